import conformance
import numpy as np
import pytest

import warploom as wl
from warploom import isa
from warploom.tuning.child import Child

CANARY = 112  # every type holds it


@pytest.fixture(scope="session")
def card():
    child = Child(conformance.Card())
    yield child
    child.stop()


@pytest.fixture(params=["simulator", pytest.param("card", marks=pytest.mark.gpu)])
def conforms(request):
    """`conforms(kernel, *inputs, gives=[...])` checks the arrays that follow the inputs.

    Without a GPU the simulator must give them, and the kernel must assemble. With one, the card
    must give them too. An element that should stay untouched is 112. `within` allows a relative
    error, for functions that the hardware approximates. A user's instructions are passed by name.
    """

    def check(kernel, *inputs, gives=(), prints="", target="sm_90a", within=None, **declared):
        arguments = [*inputs, *(np.full(x.shape, CANARY, x.dtype) for x in gives)]
        proc = kernel.trace(*arguments)
        namespace = {"wl": wl, "isa": isa, **declared}
        exec(str(proc), namespace)
        assert namespace[proc.name].trace() == proc, "its printed form traces to another program"
        compiled = wl.compile(proc, target=target)
        machines = {"simulator": lambda: conformance.in_simulator(proc, arguments)}
        if request.param == "card":
            child = request.getfixturevalue("card")
            machines["card"] = lambda: conformance.on_card(child, compiled, arguments)
        faults = []
        for machine, run in machines.items():
            try:
                results, printed = run()
            except wl.Error as error:
                faults.append(f"{machine}: {error}")
                continue
            for number, wanted in enumerate(gives):
                got = results[len(inputs) + number]
                if within is not None:
                    got = np.where(np.isclose(got, wanted, rtol=within, atol=0), wanted, got)
                if fault := conformance.difference(got, wanted):
                    faults.append(f"{machine}, output {number}: {fault}")
            if printed != prints:
                faults.append(f"{machine} printed {printed!r}, not {prints!r}")
        if faults:
            pytest.fail("\n".join(faults), pytrace=False)
        return compiled

    return check
