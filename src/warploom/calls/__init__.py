"""The call path of every operator."""
