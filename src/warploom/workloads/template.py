"""The template.yaml of hipBLASLt's find_exact.py: one problem type, its sizes and the stages."""

# ruff: noqa: SIM905
from collections.abc import Sequence
from dataclasses import replace

from warploom.ir.dtypes import f32
from warploom.workloads import fields
from warploom.workloads.blas import AMD_INDICES, CONVERTED, Gemm, Matrix, split_counts
from warploom.workloads.fields import LocatedError, located, quote
from warploom.workloads.workload import Tally, TemplateOptions, Workload
from warploom.workloads.yaml_tree import Node, Section

STAGES = ("Bench", "CreateLogic", "UpdateGrid")
_KEYS = {
    "ProblemType": """TransposeA TransposeB ComputeInputDataType DataTypeA DataTypeB DataTypeC
        DataTypeD ComputeDataType UseBias""".split(),
    "TestConfig": """ColdIter Iter AlgoMethod RequestedSolutions SolutionIndex ApiMethod
        RotatingBuffer Device""".split(),
    "TuningParameters": ["SplitK"],
}
BENCH_KEYS = (*_KEYS, "ProblemSizes")


def read(root: Node) -> Workload:
    top, tally = root.section("the template"), Tally()
    bench = top["Bench"].section("Bench")
    # AMD's guide shows a template that has lost an indent, so Bench's keys are at the top.
    is_flat = not top["Bench"] and any(key in top for key in BENCH_KEYS)
    _note_unknown(top, "the template", (*STAGES, *BENCH_KEYS) if is_flat else STAGES, tally)
    if is_flat:
        bench = top
    else:
        _note_unknown(bench, "Bench", BENCH_KEYS, tally)
    sections = {name: bench[name].section(name) for name in _KEYS}
    for name, section in sections.items():
        _note_unknown(section, name, _KEYS[name], tally)

    settings = replace(
        _timing(sections["TestConfig"], tally),
        bench="Bench" in top or is_flat,
        create_logic="CreateLogic" in top,
        update_grid="UpdateGrid" in top,
    )
    kind = _problem_type(sections["ProblemType"])
    kind.split_k = _split_k(sections["TuningParameters"]["SplitK"])
    sizes = bench["ProblemSizes"].items("ProblemSizes")
    if settings.bench and not sizes:
        tally.add(["Bench has no ProblemSizes, so there is nothing to time."], bench.node.source)
    for size in sizes:
        with located(size.source):
            tally.add(_sized(kind, size).findings(), size.source)
    return tally.workload(settings)


def _note_unknown(section: Section, name: str, known: Sequence[str], tally: Tally) -> None:
    homes = {key.lower(): home for home, keys in _KEYS.items() for key in keys}
    homes |= {key.lower(): "Bench" for key in BENCH_KEYS} | {"bench": "the top level"}
    homes |= {key.lower(): "the top level" for key in STAGES}
    for lowered, key in section.keys.items():
        if lowered in map(str.lower, known):
            continue
        source = section[key].source
        # To ignore a key that is only indented wrongly would tune some other problem.
        if lowered in homes:
            raise LocatedError(
                f"{source}: {key} is in {name}, and belongs in {homes[lowered]}. Check its indent."
            )
        hint = fields.suggestion(key, known)
        tally.add([f"the unknown key {quote(key)} in {name} is ignored.{hint}"], source)


def _timing(config: Section, tally: Tally) -> TemplateOptions:
    methods = {name: name for name in ("all", "heuristic", "index")}
    method = config.get("AlgoMethod", "all", fields.choice, methods)
    if method == "index":
        tally.add([f"AlgoMethod: {AMD_INDICES}"], config["AlgoMethod"].source)
    requested = None if method == "all" else config.get("RequestedSolutions", 2, fields.integer, 1)
    rotating = config.get("RotatingBuffer", 512, fields.integer, -fields.MAX_SIZE)
    return TemplateOptions(
        cold_iterations=config.get("ColdIter", 20, fields.integer),
        iterations=config.get("Iter", 100, fields.integer, 1),
        rotating_mib=max(rotating, 0),
        algo_method="all" if method == "all" else "heuristic",
        requested_solutions=requested,
        device=config.get("Device", 0, fields.integer),
    )


def _problem_type(section: Section) -> Gemm:
    """The template's GEMM, with no sizes yet."""
    notes: list[str] = []

    def element(key: str, default: fields.Element) -> fields.Element:
        return section.get(key, default, fields.element, notes)

    multiplied = element("ComputeInputDataType", f32)
    a, b = element("DataTypeA", multiplied), element("DataTypeB", multiplied)
    d = element("DataTypeD", element("DataTypeC", f32))
    if (c := element("DataTypeC", d)) != d:
        raise LocatedError(
            f"{section['DataTypeC'].source}: DataTypeC is {c} and DataTypeD is {d}. "
            "They must be the same."
        )
    if "ComputeInputDataType" in section and not a == b == multiplied:
        notes.append(CONVERTED)
    gemm = Gemm(
        0,
        0,
        0,
        Matrix(a, section.get("TransposeA", False, fields.transpose)),
        Matrix(b, section.get("TransposeB", False, fields.transpose)),
        Matrix(d),
        bias=section.get("UseBias", False, fields.switch),
        notes=notes,
    )
    if (sums := element("ComputeDataType", f32)) != f32:
        gemm.obstacles.append(f"sums are always float32, and ComputeDataType asks for {sums}.")
    return gemm


def _split_k(node: Node) -> tuple[int, ...]:
    splits = [node] if isinstance(node.value, str) else node.items("SplitK")
    with located(node.source):
        return split_counts("SplitK", [split.text("SplitK") for split in splits])


def _sized(kind: Gemm, size: Node) -> Gemm:
    forms = {3: "M N K", 4: "M N batch K", 8: "M N batch K lda ldb ldc ldd"}
    if not isinstance(size.value, list) or len(size.value) not in forms:
        items = size.value if isinstance(size.value, list) else [size]
        shown = ", ".join(item.value if isinstance(item.value, str) else "..." for item in items)
        raise LocatedError(
            f"{size.source}: the size {quote(shown)} should be a list, [M, N, batch, K] or "
            "[M, N, K], under ProblemSizes."
        )
    pairs = zip(forms[len(size.value)].split(), size.value, strict=True)
    value = {name: item.parsed(name, fields.integer) for name, item in pairs}
    return replace(
        kind,
        m=value["M"],
        n=value["N"],
        k=value["K"],
        batch=value.get("batch", 1),
        a=replace(kind.a, ld=value.get("lda", 0)),
        b=replace(kind.b, ld=value.get("ldb", 0)),
        d=replace(kind.d, ld=value.get("ldd", 0)),
    )
