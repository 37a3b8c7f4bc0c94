"""What transformers needs to run on Warploom. These modules import it, and load only once it is."""
