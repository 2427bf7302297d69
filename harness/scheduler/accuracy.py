"""Stopping a run whose labels cannot be right."""

from collections.abc import Sequence

from scipy.special import bdtr

from ..errors import HarnessError


def check_accuracy(victim: str, correct: int, shifts: Sequence[int], class_count: int | None) -> None:
    """Raise if clean accuracy is near chance, and there are enough images to be sure of it.

    `shifts` holds each answer minus its label. A model that says yes or no has no `class_count`,
    and is stopped only if it is almost never right.
    """
    count, chance = len(shifts), 1 / class_count if class_count else 0
    near_chance = correct <= count * (chance + 0.1 * (1 - chance))
    # A model that is only half way from chance to perfect would rarely do this badly.
    if not near_chance or bdtr(correct, count, (1 + chance) / 2) > 0.01:
        return
    if class_count is None:
        cause = "Likely causes: labels or pairs that belong to other images, or a threshold that is too high."
    elif class_count > 2 and shifts.count(-1) > count / 3:
        cause = (
            "Its answers are one below the labels, so the labels count from 1 in a format that counts from 0."
        )
    elif class_count > 2 and shifts.count(1) > count / 3:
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
