"""Which unit may restart. A unit asks in its databag, and the leader names one in the application's."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import ops

# Far longer than a restart. A unit that has not used its turn by then is taken for dead.
TURN_SECONDS = 300

# When each waiting unit asked, in seconds since 1970.
Requests = Mapping[str, int]


class Turn(NamedTuple):
    unit: str = ""
    since: int = 0


def next_turn(turn: Turn, requests: Requests, now: int) -> Turn:
    """The turn goes round, so a dead unit gets another only after all the others."""
    if turn.unit in requests and (now - turn.since < TURN_SECONDS or len(requests) == 1):
        return turn
    line = sorted(requests, key=lambda unit: (unit <= turn.unit, unit))
    return Turn(line[0], now) if line else Turn()


def may_restart(unit: str, turn: Turn, requests: Requests, now: int) -> bool:
    """A leader whose hook has failed stays the leader, and names nobody. The units then go by their names."""
    patience = TURN_SECONDS * (2 + sorted(requests).index(unit))
    return turn.unit == unit or now - max(turn.since, requests[unit]) > patience


class Turns:
    def __init__(self, model: ops.Model) -> None:
        self.model, self.relation = model, model.get_relation("replicas")

    def ask(self) -> bool:
        """Returns whether this unit may restart now. If not, a later hook may."""
        if self.relation is None or not self.relation.units:
            return True
        self.relation.data[self.model.unit].setdefault("restart", str(_now()))
        self.pass_on()
        return may_restart(self.model.unit.name, self._turn(self.relation), self._requests(self.relation), _now())

    def give_up(self) -> None:
        if self.relation is not None:
            self.relation.data[self.model.unit].pop("restart", None)

    def pass_on(self) -> None:
        if self.relation is None or not self.model.unit.is_leader():
            return
        turn = self._turn(self.relation)
        if (new := next_turn(turn, self._requests(self.relation), _now())) != turn:
            self.relation.data[self.model.app]["restart"] = f"{new.unit} {new.since}" if new.unit else ""

    def _turn(self, relation: ops.Relation) -> Turn:
        unit, _, since = relation.data[self.model.app].get("restart", "").partition(" ")
        return Turn(unit, int(since)) if since.isdecimal() else Turn()

    def _requests(self, relation: ops.Relation) -> Requests:
        asked = {unit.name: relation.data[unit].get("restart", "") for unit in (*relation.units, self.model.unit)}
        return {unit: int(when) if when.isdecimal() else 0 for unit, when in asked.items() if when}


def _now() -> int:
    return int(time.time())
