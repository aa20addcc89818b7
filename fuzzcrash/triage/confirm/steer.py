"""Find the true class of a bad access, by varying the number that steers its address.

An empty tensor has a null pointer, and a huge index lands in no block. With one element, or an index just past the end,
the same missing check gives an overrun, which shows whether it is a read or a write.
"""

from collections.abc import Iterator

from fuzzcrash.case import render
from fuzzcrash.case.config import Guard
from fuzzcrash.case.model import Case
from fuzzcrash.case.traits import is_affordable
from fuzzcrash.generate.sweep import ties
from fuzzcrash.generate.sweep.ties import Move, Part, Way
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.sandbox.outcome import Ending
from fuzzcrash.triage.confirm.confirm import Examiner
from fuzzcrash.triage.confirm.reproduce import with_the_crash
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.finding import Finding
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Category, Severity

_MOST_VARIANTS, _TIMEOUT = 48, 0.5
_FAR, _LARGER = 64, 5


def _variants(case: Case) -> Iterator[Case]:
    found = list(ties.numbers(case))
    empty = tuple(place for place, number in found if place.part is Part.SIZE and not number)
    small = [(place, number) for place, number in found if place.part is Part.SIZE and 0 < number <= _FAR]
    largest = max((number for _, number in small), default=1)
    for place, number in found:
        if place.part in (Part.ELEMENT, Part.CONSTANT) and abs(number) > _FAR:
            near = (largest, largest + 1, _FAR) if number > 0 else (-1, -largest - 1)
            yield from (ties.apply(case, Move((place,), Way.SMALLER, new)) for new in near)
    if empty:
        yield (filled := ties.apply(case, Move(empty, Way.LARGER, 1)))
        # One element may be all that the call needs, unless the other sizes grow.
        yield ties.apply(filled, Move(tuple(place for place, _ in small), Way.LARGER, largest + _LARGER))
        for size in dict.fromkeys(number for _, number in small):
            tie = tuple(place for place, number in small if number == size)
            yield ties.apply(filled, Move(tie, Way.LARGER, size + _LARGER))
        yield from (ties.apply(case, Move((place,), Way.LARGER, 1)) for place in empty)
        yield from (ties.apply(filled, Move((place,), Way.LARGER, size + _LARGER)) for place, size in small)


def steer(examiner: Examiner, finding: Finding) -> list[Finding]:
    """The memory errors, if any, that lie beside a null dereference or a wild read and say more than it does.

    Any other crash that is met on the way is a finding too.
    """
    identity, case = finding.identity, finding.case
    is_vague = identity.category in (Category.NULL_DEREFERENCE, Category.WILD_ADDRESS)
    if not (is_vague and identity.severity is not Severity.HIGH and case and examiner.guards_for(case)):
        return []
    if case.side or case.before or case.config.repeats > 1:
        return []
    case, deaths = case.configured(guard=Guard.EXACT), 0
    found, met = list[Finding](), {identity.crash_key()}
    with examiner.hurried(_TIMEOUT).reusing() as quick:
        for variant in list(filter(is_affordable, _variants(case)))[:_MOST_VARIANTS]:
            if deaths >= WEIGHTS.deaths_in_steering:
                break
            outcome = quick.run(variant, render.body(variant))
            deaths += outcome.failed
            if outcome.ending is not Ending.CRASHED:
                continue
            seen = diagnose(outcome, variant, examiner.ops)
            is_worse = seen.identity.category in MEMORY_ERRORS and seen.identity.rank < identity.rank
            if is_worse or not (seen.identity.crash_key() in met or seen.identity.is_same(identity)):
                met.add(seen.identity.crash_key())
                found += with_the_crash(examiner.examine(variant), examiner.unconfirmed(seen, variant))
            if is_worse:
                break
    return found
