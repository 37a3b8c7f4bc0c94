"""What the commands share. Markup is off, so that text from users' files stays text."""

from rich.console import Console

from warploom.errors import Error
from warploom.problems import GPUS, Gpu

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def gpu_named(name: str) -> Gpu:
    """The kind of card that `--gpu` names."""
    if name.upper() not in GPUS:
        raise Error(f"--gpu {name!r} is not a known card. Choose from {', '.join(GPUS)}.")
    return GPUS[name.upper()]


def default_gpu(name: str | None) -> Gpu:
    """The card that `--gpu` names, else this machine's first, else an H100."""
    if name is not None:
        return gpu_named(name)
    from warploom import dispatch, runtime

    return dispatch.gpu_at(0) if runtime.device_count() else GPUS["H100"]
