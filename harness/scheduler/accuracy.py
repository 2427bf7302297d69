"""Stopping a run whose labels cannot be right."""

from collections.abc import Sequence

from scipy.special import bdtr

from ..errors import HarnessError


def check_accuracy(victim: str, answers: Sequence[int], labels: Sequence[int], class_count: int) -> None:
    """Raise if clean accuracy is near chance, and there are enough images to be sure of it."""

    def matches(shift: int) -> int:
        return sum(answer == label + shift for answer, label in zip(answers, labels, strict=True))

    correct, count, chance = matches(0), len(labels), 1 / class_count
    near_chance = correct <= count * (chance + 0.1 * (1 - chance))
    # A model that is only half way from chance to perfect would rarely do this badly.
    if not near_chance or bdtr(correct, count, (1 + chance) / 2) > 0.01:
        return
    if class_count > 2 and matches(-1) > count / 3:
        cause = (
            "Its answers are one below the labels, so the labels count from 1 in a format that counts from 0."
        )
    elif class_count > 2 and matches(1) > count / 3:
        cause = (
            "Its answers are one above the labels, so the labels count from 0 in a format that counts from 1."
        )
    else:
        cause = (
            "Likely causes: labels that belong to other images, classes in another order than its outputs, "
            "a wrong mean or std, or untrained weights."
        )
    raise HarnessError(
        f"{victim} gets {correct} of {count} clean images right, which is near chance. {cause} "
        "If the data is really this hard, pass --allow-low-accuracy."
    )
