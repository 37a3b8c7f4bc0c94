import pytest

from warploom import workloads
from warploom.errors import Error


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes from a file whose name says nothing of its format."""

    def read(content):
        path = tmp_path / "work"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return workloads.read([path])

    return read


@pytest.fixture
def problem(read):
    """The one problem of a file that gives no warning."""

    def problem(content):
        workload = read(content)
        assert workload.warnings() == []
        (entry,) = workload.entries
        return entry.problem

    return problem


@pytest.fixture
def reason(read):
    """Why the one call of a file is skipped."""

    def reason(content):
        workload = read(content)
        assert workload.entries == ()
        (skipped,) = workload.skipped
        return skipped.reason

    return reason


@pytest.fixture
def refusal(read, tmp_path):
    """The message that refuses a file, from the file's name on."""

    def refusal(content):
        with pytest.raises(Error) as refused:
            read(content)
        assert str(refused.value).startswith(f"{tmp_path}/work")
        return str(refused.value).removeprefix(f"{tmp_path}/")

    return refusal
