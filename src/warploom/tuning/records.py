"""A result as the text of its file in `0_Bench`, and back."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from warploom.dispatch import tables
from warploom.errors import Error
from warploom.library import Config, from_record
from warploom.tuning.results import Limits, Result, Score, Trial

_Time = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
_Config = dict[str, Any]


class _Score(msgspec.Struct, omit_defaults=True):
    time_us: _Time
    spread: Annotated[float, msgspec.Meta(ge=0, le=1e15)] = 0.0


class _Trial(msgspec.Struct, omit_defaults=True):
    config: _Config
    estimate_us: _Time
    time_us: _Time | None = None
    fault: str | None = None


class _Limits(msgspec.Struct, omit_defaults=True):
    tflops: _Time
    terabytes_per_s: _Time
    health: str = ""
    faults: tuple[str, ...] = ()


class _File(msgspec.Struct, kw_only=True):
    format: int
    problem: dict[str, Any]
    card: tables.CardKind
    measured: bool
    count: Annotated[int, msgspec.Meta(ge=0)]
    spelled: str
    name: str
    winner: _Config | None
    score: _Score | None
    untuned: _Config | None
    untuned_score: _Score | None
    vendor: str | None
    vendor_score: _Score | None
    limits: _Limits
    stamp: str
    notes: tuple[str, ...]
    trials: list[_Trial]


def render_result(result: Result) -> str:
    """JSON, with one field or one trial a line."""

    def rounded(time_us: float) -> float:
        return max(round(time_us, 4), 1e-4)

    def config(value: Config | None) -> _Config | None:
        return tables.config_record(value) if value else None

    def score(value: Score | None) -> _Score | None:
        return _Score(rounded(value.time_us), round(value.spread, 5)) if value else None

    trials = [
        _Trial(
            tables.config_record(trial.config),
            rounded(trial.estimate_us),
            trial.time_us and rounded(trial.time_us),
            trial.fault,
        )
        for trial in result.trials
    ]
    file = _File(
        format=tables.FORMAT,
        problem=tables.short_record(result.problem),
        card=result.card,
        measured=result.measured,
        count=result.count,
        spelled=result.spelled,
        name=result.name,
        winner=config(result.winner),
        score=score(result.score),
        untuned=config(result.untuned),
        untuned_score=score(result.untuned_score),
        vendor=result.vendor,
        vendor_score=score(result.vendor_score),
        limits=_Limits(*dataclasses.astuple(result.limits)),
        stamp=result.stamp,
        notes=result.notes,
        trials=trials,
    )
    fields = msgspec.to_builtins(file)
    rows = ",\n".join(f"  {json.dumps(trial)}" for trial in fields.pop("trials"))
    head = "".join(f' "{name}": {json.dumps(value)},\n' for name, value in fields.items())
    return f'{{\n{head} "trials": [\n{rows}\n ]\n}}\n'


def read_result(path: Path) -> Result:
    document = tables.read_document(path)
    tables.check_format(path, document)

    def config(record: _Config | None) -> Config | None:
        return None if record is None else tables.config_from_record(record)

    def score(record: _Score | None) -> Score | None:
        return Score(record.time_us, record.spread) if record else None

    try:
        file = msgspec.convert(document, _File)
        if (file.winner is None) != (file.score is None):
            raise Error("it has only one of `winner` and `score`")
        return Result(
            from_record(file.problem),
            file.card,
            file.measured,
            Limits(*msgspec.structs.astuple(file.limits)),
            count=file.count,
            spelled=file.spelled,
            name=file.name,
            stamp=file.stamp,
            winner=config(file.winner),
            score=score(file.score),
            untuned=config(file.untuned),
            untuned_score=score(file.untuned_score),
            vendor=file.vendor,
            vendor_score=score(file.vendor_score),
            trials=tuple(
                Trial(tables.config_from_record(t.config), t.estimate_us, t.time_us, t.fault)
                for t in file.trials
            ),
            notes=file.notes,
        )
    except (Error, KeyError, TypeError, msgspec.ValidationError) as error:
        raise tables.damaged(path, error) from None
