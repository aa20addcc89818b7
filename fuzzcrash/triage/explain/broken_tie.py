"""Find two numbers of a failing call that must agree and do not, such as an index and the size that bounds it.

Such a pair is a tie, and each of the two is one of its ends. To mend a call is to change it so that it returns.

The evidence is that either end can be made to fit the other, and the call then returns. Valid calls only give hints.
Sizes are often equal by chance, so a place is not named if some call returns with that place still at odds.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fuzzcrash.case import expressions
from fuzzcrash.case.model import Case, Tensor
from fuzzcrash.generate.sweep import ties
from fuzzcrash.generate.sweep.ties import Move, Part, Place, Way
from fuzzcrash.triage.finding.causes import Cause, CauseKind
from fuzzcrash.triage.finding.departures import argument_name, changed_arguments

_LARGEST_SIZE, _LONGEST_LIST = 1 << 12, 64
_LARGEST_FACTOR, _HIGHEST_RANK = 8, 5
_MOST_FIRST_ENDS = 6
Group = tuple[Place, ...]
"""Places that hold one number, and move together."""


class Result(Enum):
    """How a variant of a failing case ends."""

    RETURNS = auto()
    RAISES = auto()
    THE_BUG = auto()
    UNKNOWN = auto()
    """It fails in another way, or there was no time to try it."""


def _key(place: Place) -> tuple[object, ...]:
    return place.slot.call, place.slot.name or place.slot.path[0], place.slot.path[1:], place.part, place.position


def _axis_from_the_end(place: Place) -> int | None:
    """Where a size stands in its shape, or an element in a short vector, which may be a shape. None for any other."""
    value = place.slot.value
    if isinstance(value, Tensor) and place.part is Part.SIZE:
        return len(value.shape) - place.position
    is_a_shape = isinstance(value, Tensor) and len(value.shape) == 1 and value.size <= _HIGHEST_RANK
    return value.size - place.position if isinstance(value, Tensor) and is_a_shape else None


class Usual:
    """The numbers of some valid calls, which hint at the places that must agree."""

    def __init__(self, valid: Sequence[Case]) -> None:
        self._calls = [{self._key(one, place): number for place, number in ties.numbers(one)} for one in valid]

    @staticmethod
    def _key(case: Case, place: Place) -> tuple[object, ...]:
        return case.calls[place.slot.call].api, *_key(place)[1:], _axis_from_the_end(place)

    def numbers(self, case: Case, place: Place) -> tuple[int | None, ...]:
        return tuple(call.get(self._key(case, place)) for call in self._calls)

    def splits(self, case: Case) -> list[dict[int, Group]]:
        """The sets of places on one axis that are equal in every valid call and not in this case, each by number."""
        sets: dict[object, dict[int, Group]] = {}
        for place, number in ties.numbers(case):
            usual, axis = self.numbers(case, place), _axis_from_the_end(place)
            if axis and any(usual):
                by_number = sets.setdefault((usual, axis), {})
                by_number[number] = (*by_number.get(number, ()), place)
        return [by_number for by_number in sets.values() if len(by_number) > 1]


def _number(case: Case, place: Place) -> int:
    return next(number for other, number in ties.numbers(case) if _key(other) == _key(place))


def _can_hold(place: Place, number: int) -> bool:
    """Whether a place can take a number, and the case still be stored. A list, or a sorted vector, lists each item."""
    value = place.slot.value
    is_listed = isinstance(value, Tensor) and len(value.shape) == 1 and len(value.values) > 1
    most = {Part.LENGTH: _LONGEST_LIST, Part.SIZE: _LARGEST_SIZE if is_listed else 2**63}.get(place.part)
    return most is None or 0 < number <= most


def _with(case: Case, places: Group, number: int) -> Case:
    return ties.apply(case, Move(places, Way.SETTING, number))


class Term(NamedTuple):
    """A place that holds `factor * size + offset`."""

    place: Place
    factor: int = 1
    offset: int = 0
    is_bound: bool = True
    """False once a call has returned with this place alone at odds with the other end."""

    def number(self, size: int) -> int:
        return self.factor * size + self.offset


class End(NamedTuple):
    """One end of a tie: places that follow from one size. In a valid call, both ends have the same size.

    The first term names the end. One with another rule only keeps up with it, as the rows of a weight matrix do with
    the size of a cell.
    """

    terms: tuple[Term, ...]

    @staticmethod
    def of(places: Group, factor: int = 1, offset: int = 0) -> "End":
        return End(tuple(Term(place, factor, offset) for place in places))

    @property
    def first(self) -> Term:
        return self.terms[0]

    @property
    def own(self) -> list[Term]:
        """The terms that differ from the first only in their place. One that is no longer bound is not among them."""
        return [term for term in self.terms if term[1:] == self.first[1:]]

    def size(self, case: Case) -> int:
        return (_number(case, self.first.place) - self.first.offset) // self.first.factor

    def resized(self, case: Case, size: int) -> Case:
        """The case with this end at another size, or as it is if that cannot be."""
        if all(_can_hold(term.place, term.number(size)) for term in self.terms):
            for term in self.terms:
                case = _with(case, (term.place,), term.number(size))
        return case

    def names(self, case: Case) -> list[str]:
        """The arguments that hold its own number."""
        slots = [term.place.slot for term in self.own]
        names = (
            argument_name(case, slot.call, slot.name or f"argument {slot.path[0] + 1}")
            + "".join(f"[{index}]" for index in slot.path[1:])
            for slot in slots
        )
        return list(dict.fromkeys(names))

    def words(self, case: Case) -> str:
        (slot, part, position), (name, *others) = self.first.place, self.names(case)
        axes = [str(term.place.position) for term in self.own if term.place[:2] == (slot, part)]
        number = _number(case, self.first.place)
        shown, rank = expressions.constant(number), len(slot.value.shape) if isinstance(slot.value, Tensor) else 0
        if part is Part.SIZE and (rank > 2 or axes[1:]):
            words = f"`{name}` has the size {shown} on {'axes' if axes[1:] else 'axis'} {' and '.join(axes)}"
        elif part in (Part.SIZE, Part.LENGTH):
            noun = "item" if part is Part.LENGTH else "element" if rank == 1 else ("row", "column")[position]
            words = f"`{name}` has {shown} {noun}{'' if number == 1 else 's'}"
        elif rank > 1:
            words = f"`{name}` holds {shown}"
        else:
            words = f"`{name}{f'[{position}]' if rank else ''}` is {shown}"
        if not others:
            return words
        rest = f" and `{others[1]}`" if len(others) == 2 else f" and {len(others) - 1} more" if others[1:] else ""
        return f"{words} (like `{others[0]}`{rest})"


class Tie(NamedTuple):
    """Two ends that must agree. `wrong` is the one that a reader would mend, as that changes the fewest arguments."""

    wrong: End
    other: End

    def mended(self, case: Case) -> Case:
        return self.wrong.resized(case, self.other.size(case))

    def widened(self, case: Case, size: int) -> Case:
        """The case with its larger end at a greater size, so that the ends are further apart."""
        return max(self, key=lambda end: end.size(case)).resized(case, size)

    def cause(self, case: Case) -> Cause:
        wrong, other = self
        index, bound = sorted(self, key=lambda end: end.first.offset)
        is_an_index = index.first.place.part is not Part.SIZE and index.first.offset == bound.first.offset - 1
        if is_an_index and index.size(case) > bound.size(case):
            text = f"{index.words(case)}, and {bound.words(case)}: nothing checks that the first is below the second"
            return Cause(CauseKind.VALUE, index.names(case)[0], text)
        ends = f"{wrong.words(case)}, and {other.words(case)}"
        if wrong.first[1:] != other.first[1:]:
            ends += f", which makes {expressions.constant(wrong.first.number(other.size(case)))}"
        return Cause(CauseKind.SIZE, wrong.names(case)[0], f"{ends}: nothing checks that they agree")


def _axes(one: End, other: End) -> set[int | None]:
    places = one.first.place, other.first.place
    if {place.part for place in places} == {Part.SIZE, Part.CONSTANT}:  # A script may give a shape as a plain list.
        return {at.position if at.part is Part.SIZE else next(iter(at.slot.path[1:]), None) for at in places}
    return {_axis_from_the_end(place) for place in places}


def _are_on_one_axis(one: End, other: End) -> bool:
    axes = _axes(one, other)
    return len(axes) == 1 and None not in axes


def _is_askew(one: End, other: End) -> bool:
    """Whether two ends lie on different axes. Such a tie is less likely: any axis mends a tensor that is too small."""
    return len(_axes(one, other) - {None}) > 1


def _groups(case: Case) -> list[tuple[Group, int]]:
    """Each place alone and each set of places that may have to agree, with their number. Sizes come first."""
    found, groups = list(ties.numbers(case)), dict[frozenset[object], tuple[Group, int]]()
    for number in dict.fromkeys(number for _, number in found):
        alike = [place for place, other in found if other == number]
        for group in [*((place,) for place in alike), *ties.parts_of_a_tie(alike)]:
            # Any two of many places seldom belong together, and there are a great many such pairs.
            if group and (len(group) != 2 or len(alike) <= 6):
                groups.setdefault(frozenset(map(_key, group)), (group, number))
    return sorted(groups.values(), key=lambda pair: (pair[0][0].part is not Part.SIZE, len(pair[0])))


class TieSearch:
    def __init__(self, case: Case, valid: Sequence[Case], result: Callable[[Case], Result]) -> None:
        self._case, self._usual, self._result, self._groups = case, Usual(valid), result, _groups(case)
        self._mends: list[tuple[Group, int]] = []
        """The groups that have mended the case, each with the nearest number that does so."""

    def _first_ends(self) -> Iterator[tuple[Group, int]]:
        numbers = {number for _, number in self._groups if 0 < number <= _LARGEST_SIZE}
        divisors = {
            number // factor for number in numbers for factor in range(2, _LARGEST_FACTOR) if number % factor == 0
        }
        for group, old in self._groups:
            near = {new + step for new in numbers for step in (0, -1)} | divisors | {old + 1, old - 1, 2 * old}
            for new in sorted(near - {old}, key=lambda new: abs(new - old)):
                # A size is never made 0, since an empty tensor only skips the loop that is at fault.
                is_fair = 0 <= new <= _LARGEST_SIZE and all(_can_hold(place, new) for place in group)
                if is_fair and self._result(_with(self._case, group, new)) is Result.RETURNS:
                    self._mends.append((group, new))
                    yield group, new
                    break

    def _mends_too(self, one: End, other: End) -> Result:
        """How the case ends once the other end is made to fit the first."""
        return self._result(Tie(other, one).mended(self._case))

    def _is_borne_out(self, one: End, other: End) -> bool:
        """Whether a valid call keeps to a rule, if any has both its ends. A large enough tensor mends many rules."""
        ends = [self._usual.numbers(self._case, end.first.place) for end in (one, other)]
        pairs = [(a, b) for a, b in zip(*ends, strict=True) if a is not None and b is not None]
        if {one.first.place.part, other.first.place.part}.isdisjoint([Part.SIZE, Part.LENGTH]):
            return False  # Two numbers that are no sizes mend a call most often by skipping its work.
        if one.first.place.part is not Part.SIZE and one.first.offset < 0:
            return all(index < bound for index, bound in pairs)
        return not pairs or any((a - one.first.offset) * other.first.factor == b * one.first.factor for a, b in pairs)

    def _splits_more(self, tie: Tie) -> bool:
        """Whether a mend parts sizes that are equal in this case and in every valid call. It then works by chance."""
        return len(self._usual.splits(tie.mended(self._case))) > len(self._usual.splits(self._case))

    def _followed(self, end: End, case: Case, other: End) -> Iterator[End]:
        """An end with one more size that keeps its distance from it. A kernel often checks such a sum."""
        taken = {_key(term.place) for term in (*end.terms, *other.terms)}
        for place, number in ties.numbers(case):
            if place.part is Part.SIZE and _key(place) not in taken:
                yield End((*end.terms, Term(place, 1, number - end.size(case))))

    def _past_a_refusal(self, case: Case, end: End, size: int, other: End) -> Result:
        """How a case ends with one end at another size, and a second size following it if that is refused."""
        ends = itertools.chain([end], self._followed(end, case, other))
        results = (self._result(moved) for one in ends if (moved := one.resized(case, size)) is not case)
        return next((result for result in results if result is not Result.RAISES), Result.RAISES)

    def _with_its_bound_places(self, tie: Tie) -> Tie | None:
        """The tie, naming only those places of its other end that must agree with the first. None if none must."""
        (wrong, other), case = tie, self._case
        is_the_larger = other.size(case) > wrong.size(case)
        agreeing = (tie if is_the_larger else Tie(other, wrong)).mended(case)
        if self._result(agreeing) is not Result.RETURNS:
            return tie
        at_odds, own = other.size(case) + is_the_larger, other.own
        bound = [
            term for term in own if self._past_a_refusal(agreeing, End((term,)), at_odds, wrong) is not Result.RETURNS
        ]
        rest = [term._replace(is_bound=term not in own) for term in other.terms if term not in bound]
        return Tie(wrong, End((*bound, *rest))) if bound else None

    def _holds_one_further(self, one: End, other: End) -> bool:
        """Whether ends that are one apart break and mend alike at the next size. A count of 0 mends any call."""
        smaller, larger = sorted((one, other), key=lambda end: end.size(self._case))
        size = larger.size(self._case)
        broken = larger.resized(smaller.resized(self._case, size), size + 1)
        results = self._result(broken), self._result(smaller.resized(broken, size + 1))
        return results == (Result.THE_BUG, Result.RETURNS)

    def _with_its_other_end(self, first: Group, new: int) -> Tie | None:
        case, taken = self._case, set(map(_key, first))
        old, free = _number(case, first[0]), [pair for pair in self._groups if taken.isdisjoint(map(_key, pair[0]))]
        sizes = [(group[0], number) for group, number in free if not group[1:] and group[0].part is Part.SIZE]
        rules = filter(None, (_ends(first, old, new, group, number) for group, number in free))
        refused: list[Tie] = []
        askew = None
        for _, one, other in sorted(rules, key=lambda rule: (rule[0], _is_askew(*rule[1:]))):
            if askew and not _are_on_one_axis(one, other):
                continue
            is_worth_a_try = one.size(case) <= _LARGEST_SIZE and self._is_borne_out(one, other)
            ending = self._mends_too(one, other) if is_worth_a_try else Result.UNKNOWN
            if ending is Result.RETURNS and one.first.offset and not self._holds_one_further(one, other):
                continue
            if ending is Result.RETURNS and not _is_askew(one, other):
                return Tie(one, other)
            if ending is Result.RETURNS and not any(map(self._splits_more, [Tie(one, other), Tie(other, one)])):
                askew = askew or Tie(one, other)
            refused += [Tie(one, other)] if ending is Result.RAISES and other.first.factor > 1 else []
        for one, other in refused:
            for followed in self._followed(other, case, one):
                if self._mends_too(one, followed) is Result.RETURNS:
                    return Tie(one, followed)
        if askew:
            return askew
        # All the other arguments may follow from the size that the first end lacks.
        terms = [Term(place, number // new) for place, number in sizes if new > 1 and number and number % new == 0]
        rest = End(tuple(sorted(terms, key=lambda term: term.factor)))
        return Tie(End.of(first), rest) if terms and self._mends_too(End.of(first), rest) is Result.RETURNS else None

    def _effort(self, tie: Tie) -> tuple[int, bool]:
        """A sort key for mends: fewest changed arguments first, and then one that makes a number smaller."""
        case = self._case
        return len(changed_arguments(case, tie.mended(case))), tie.wrong.size(case) < tie.other.size(case)

    def _easiest(self, *ties: Tie) -> Tie:
        return min(ties, key=self._effort)

    def _ties(self) -> Iterator[Tie]:
        case, likely = self._case, list[tuple[Group, int]]()
        for by_number in self._usual.splits(case):
            for one, other in itertools.combinations(map(End.of, by_number.values()), 2):
                both = Tie(one, other), Tie(other, one)
                mending = [tie for tie in both if self._result(tie.mended(case)) is Result.RETURNS]
                endings = (self._past_a_refusal(case, end, fixed.size(case), fixed) for end, fixed in both)
                # Every valid call has these ends equal, so one that cannot move alone need only lose the bug.
                if mending and Result.THE_BUG not in endings:
                    yield self._easiest(*mending)
                likely += [(tuple(term.place for term in end.terms), fixed.size(case)) for end, fixed in mending]
        askew: list[Tie] = []
        for first, new in itertools.chain(likely, itertools.islice(self._first_ends(), _MOST_FIRST_ENDS)):
            if tie := self._with_its_other_end(first, new):
                tie = self._easiest(tie, Tie(tie.other, tie.wrong))
                yield from [] if _is_askew(*tie) else [tie]
                askew.append(tie)
        yield from askew

    def tie(self) -> Tie | None:
        """The tie that the case breaks, or None unless both of its ends can be told."""
        return next(filter(None, map(self._with_its_bound_places, self._ties())), None)

    def one_end(self) -> tuple[Cause, Case] | None:
        """After a search that found no tie: a size that does not fit the rest of the call, with the mended case."""
        # Any axis mends a tensor that is too small, so a size that is too large says more.
        for group, new in sorted(self._mends, key=lambda mend: mend[1] > _number(self._case, mend[0][0])):
            if all(place.part is Part.SIZE for place in group):
                end = End.of(group)
                text = f"{end.words(self._case)}, and the other arguments need {new}"
                return Cause(CauseKind.SIZE, end.names(self._case)[0], text), _with(self._case, group, new)
        return None


def _ends(first: Group, old: int, new: int, second: Group, number: int) -> tuple[int, End, End] | None:
    """The rank and the ends of the simplest rule by which `number` in `second` asks for `new` in `first`."""
    is_a_size = second[0].part in (Part.SIZE, Part.LENGTH)
    if number == new != 0:
        return 0, End.of(first), End.of(second)
    if new > 0 and number % new == 0 and 1 < number // new <= _LARGEST_FACTOR and number != new + 1:
        return 2, End.of(first), End.of(second, number // new)
    if number > 0 and new % number == 0 and 1 < new // number <= _LARGEST_FACTOR and old % (new // number) == 0:
        return 2, End.of(first, new // number), End.of(second)
    # An index is below its bound, and a vector of splits is one longer than its rows.
    if abs(number - new) == 1 and (is_a_size or new > 0) and number > 0:
        return 1, End.of(first, offset=new - number), End.of(second)
    return None
