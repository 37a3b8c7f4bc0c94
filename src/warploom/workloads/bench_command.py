"""hipblaslt-bench's flags: typed by hand, in a script, or logged with `HIPBLASLT_LOG_MASK=32`."""

# ruff: noqa: SIM905
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from warploom.errors import Error
from warploom.workloads import bench_options, fields, shell
from warploom.workloads.bench_options import PROBLEM_SWITCHES, PROBLEM_VALUES, SCALES
from warploom.workloads.blas import AMD_INDICES
from warploom.workloads.fields import located, quote
from warploom.workloads.workload import Finding, Tally, TemplateOptions, Workload

_SHORT = {
    "r": "precision",
    "i": "iters",
    "j": "cold_iters",
    "f": "function",
    "v": "verify",
    "h": "help",
}
_SETTINGS = frozenset(
    ("iters", "cold_iters", "rotating", "device", "algo_method", "requested_solution")
)
# These change neither the problem nor the search.
_OTHER_VALUES = frozenset(
    """lde stride_e alpha alphai betai scale_type aux_type bias_type bias_stride activation_arg1
    activation_arg2 solution_index api_method wgm workspace initialization
    skip_slow_solution_ratio yaml data""".split()
)
_OTHER_SWITCHES = frozenset(
    """any_stride c_equal_d use_user_args flush use_gpu_timer print_kernel_info verify ulp hmm
    adaptive dump_matrix log_function_name help version""".split()
)
_SWITCHES = PROBLEM_SWITCHES | SCALES | _OTHER_SWITCHES
_SWITCH_FLAGS = frozenset(("-v", "-h", *(f"--{name}" for name in _SWITCHES)))
_PROBLEM = PROBLEM_VALUES | PROBLEM_SWITCHES | SCALES
KNOWN = _PROBLEM | _SETTINGS | _OTHER_VALUES | _OTHER_SWITCHES

_COMMAND = re.compile(r"hipblaslt-bench(?:\.exe)?[\"']?\s+(?=[-\u2010-\u2014])", re.IGNORECASE)
# These differ between calls of one problem, and would only make the log slow to read.
_VARYING = re.compile(r"--(?:alpha|solution_index) +-?[0-9.]+(?= )")


@dataclass(slots=True)
class _Command:
    options: dict[str, str] = field(default_factory=dict)
    bare_words: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def states_a_problem(self) -> bool:
        return any(name in _PROBLEM and name != "splitk" for name in self.options)

    def findings(self) -> list[Finding]:
        stated = bench_options.describe(self.options) if self.states_a_problem else []
        return [*stated, *self.notes]


def find(line: str) -> str | None:
    """The flags, if the line holds a command."""
    match = _COMMAND.search(line)
    return match and _VARYING.sub("--alpha 1", line[match.end() :])


def parse(text: str) -> list[Finding]:
    findings: list[Finding] = []
    for arguments in shell.commands(text, _COMMAND):
        command = _split(arguments)
        if command.bare_words and command.states_a_problem:
            raise Error(f"{quote(command.bare_words[0])} is neither a flag nor a flag's value.")
        for name in sorted(command.options.keys() & {"yaml", "data"}):
            path = quote(command.options[name])
            command.notes.append(f"the problems of --{name} {path} are not read. Pass that file.")
        findings += command.findings()
    return findings


def is_cut(line: str, earlier: str) -> bool:
    """Whether a line with no end lacks flags, given the whole command before it, if any."""
    own = shell.flag_names(line)
    # The library starts each line with --api_method, and always gets as far as the types.
    if "--api_method" not in own[:1]:
        return shell.stops_early(line, earlier)
    needed = {"--compute_type", *{"--activation_type"}.intersection(shell.flag_names(earlier))}
    return not needed.issubset(own) or shell.ends_inside_type(line)


def parse_bench_flags(arguments: Sequence[str]) -> tuple[Workload, list[str]]:
    """The problem and the settings that the flags state, and the files named among them.

    The workload is empty if no flag describes a problem, and always has settings.
    """
    with located("command line"):
        command = _split(arguments)
        if "data" in command.options:
            raise Error("--data names a binary file, which cannot be read. Use --yaml.")
        settings = _settings(command)
        tally = Tally()
        tally.add(command.findings(), "command line")
    named = [command.options["yaml"]] if "yaml" in command.options else []
    return tally.workload(settings), command.bare_words + named


def _split(arguments: Sequence[str]) -> _Command:
    command, repeated = _Command(), None
    for flag, value in shell.flags(arguments, _SWITCH_FLAGS):
        if flag is None:
            assert value is not None
            command.bare_words.append(value)
            continue
        name = bench_options.option_name(flag.lstrip("-").replace("-", "_"))
        name = _SHORT.get(name, name)
        if name not in KNOWN:
            hint = fields.suggestion(flag, (f"--{known}" for known in KNOWN))
            its_value = "" if value is None else " with its value"
            command.notes.append(f"the unknown flag {quote(flag)} is ignored{its_value}.{hint}")
            continue
        if value is None and name not in _SWITCHES:
            raise Error(f"{flag} needs a value.")
        value = "1" if value is None else value
        if name == "splitk":
            value = f"{command.options.get(name, '')} {value}"
        elif name in _PROBLEM and command.options.get(name, value) != value:
            repeated = (
                f"{flag} is given twice, as {quote(command.options[name])} and {quote(value)}."
            )
            continue
        command.options[name] = value
    # A grouped GEMM repeats its sizes, once for each group.
    if repeated and "grouped_gemm" not in command.options:
        raise Error(repeated)
    return command


def _settings(command: _Command) -> TemplateOptions:
    options = command.options

    def value(name: str, least: int = 0) -> int | None:
        return fields.integer(f"--{name}", options[name], least) if name in options else None

    method, requested, rotating = None, value("requested_solution", -1), value("rotating", -1)
    if "algo_method" in options:
        methods = {name: name for name in ("all", "heuristic", "index")}
        method = fields.choice("--algo_method", options["algo_method"], methods)
    if method == "index":
        command.notes.append(AMD_INDICES)
    exhaustive = method == "all" or requested == -1
    # Logged commands carry 0 for both counts, which means that they were not set.
    iterations, cold_iterations = value("iters"), value("cold_iters")
    return TemplateOptions(
        cold_iterations=None if iterations == 0 and not cold_iterations else cold_iterations,
        iterations=iterations or None,
        rotating_mib=None if rotating is None else max(rotating, 0),
        algo_method="all" if exhaustive else "heuristic" if method or requested else None,
        requested_solutions=None if exhaustive else requested or None,
        device=value("device"),
    )
