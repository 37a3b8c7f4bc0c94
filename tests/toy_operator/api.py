from functools import partial

from toy_operator.problem import Pick
from warploom import Error
from warploom.calls import perform
from warploom.library import FLOATS, INDICES
from warploom.library.request import Request, Signature, window


def pick(table, index):
    return perform(PICK, (table, index, None, None), [], ())


def public_call(problem, operands):
    return partial(pick, operands["table"], operands["index"])


def _request(arrays):
    (rows, length), (picks,) = arrays["table"].shape, arrays["index"].shape
    problem = Pick(picks, length, rows, arrays["table"].dtype)
    results = {name: problem.operands()[name] for name in problem.outputs}

    def check(host):
        if ((host["index"] < 0) | (host["index"] >= rows)).any():
            raise Error(f"an index is outside the table's {rows} rows.")

    inputs = {name: window(name, array) for name, array in arrays.items()}
    return Request(problem, inputs | results, results, check=check)


PICK = Signature(
    "pick",
    _request,
    inputs={"table": FLOATS, "index": INDICES},
    outputs={"picked": FLOATS, "sums": FLOATS},
)
