from warploom.library.reference import Expected


def reference(problem, inputs):
    picked = inputs["table"][inputs["index"]]
    sums = Expected(picked.sum(-1), 2**-20 * abs(picked).sum(-1))
    return {"picked": Expected(picked, 0), "sums": sums}
