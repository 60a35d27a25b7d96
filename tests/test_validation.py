from collections.abc import Sequence
from typing import Annotated

import pytest

from tensortree import TensortreeError
from tensortree.validation import Bound, Fraction, PositiveInt, get_bounds, validate_arguments

type Count = PositiveInt
type NestedCount = Count
type OptionalCount = NestedCount | None
type Counts = Sequence[Count]
type CountTree = Count | Sequence[CountTree]
type Identity[T] = T
type OneOrMany[T] = T | Sequence[T]
type Positive[T] = Annotated[T, Bound("an integer of at least 1", lambda value: value >= 1)]
type PositiveSequence[T] = Sequence[Positive[T]]
type Second[First, T] = T | None

SCALAR_ALIASES = [Count, NestedCount, OptionalCount, Identity[Count], Positive[int], Second[Fraction, Count]]
SEQUENCE_ALIASES = [Counts, CountTree, OneOrMany[Count], PositiveSequence[int], Identity[Counts]]


def make_validated_identity(annotation):
    @validate_arguments
    def return_count(count: annotation):
        return count

    return return_count


@pytest.mark.parametrize("alias", [*SCALAR_ALIASES, *SEQUENCE_ALIASES, Positive])
def test_type_alias_keeps_range_check(alias):
    assert {bound.description for bound in get_bounds(alias)} == {"an integer of at least 1"}
    return_count = make_validated_identity(alias)
    assert return_count(3) == 3
    with pytest.raises(TensortreeError, match="count: expected an integer of at least 1, found 0"):
        return_count(0)


@pytest.mark.parametrize("alias", SEQUENCE_ALIASES)
def test_sequence_alias_checks_each_item(alias):
    return_count = make_validated_identity(alias)
    assert return_count([1, 2]) == [1, 2]
    with pytest.raises(TensortreeError, match="found 0"):
        return_count([1, 0])


@pytest.mark.parametrize("alias", SCALAR_ALIASES)
def test_scalar_alias_rejects_sequence(alias):
    with pytest.raises(TensortreeError, match=r"found \[1, 2\]"):
        make_validated_identity(alias)([1, 2])
