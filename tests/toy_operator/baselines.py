from warploom.library.baseline import Baseline


def baselines(problem, on_gpu):
    def run(operands):
        picked = operands["table"][operands["index"]]
        return {"picked": picked, "sums": picked.float().sum(-1)}

    return {"torch": Baseline(run)}
