"""A program with sums over ranks, which runs only once all of them are ready to run theirs."""

from collections.abc import Sequence

from ferrule.runtime.communicator import Communicator
from ferrule.target.backend import Call, Data
from ferrule.target.collective import ALL_REDUCE
from ferrule.target.program import Program


def joint(communicator: Communicator, call: Call, program: Program) -> Call:
    """`call` itself, unless its `program` needs the other ranks."""
    launches = (launch for launch in program.launches if launch.routine == ALL_REDUCE)
    sums = [f"{x.settings['subject']} in {x.buffers[0].nbytes} bytes" for x in launches if x.settings]
    return _JointCall(call, sums, communicator) if sums else call


class _JointCall:
    def __init__(self, call: Call, sums: Sequence[str], communicator: Communicator) -> None:
        self._call, self._communicator = call, communicator
        self._topics = {f"sum {number} of the call": subject for number, subject in enumerate(sums, start=1)}
        self.prepare, self.warm_up = call.prepare, call.warm_up

    def start(self) -> None:
        self.run([])

    def run(self, inputs: Sequence[Data]) -> tuple[list[Data], int, int]:
        self.warm_up()  # What can fail on one rank alone comes before the meeting.
        with self._communicator._exchanging(self._topics):
            return self._call.run(inputs)

    def time(self, inputs: Sequence[Data], seconds: list[float]) -> tuple[list[Data], int, int]:
        self.warm_up()
        with self._communicator._exchanging(self._topics):
            return self._call.time(inputs, seconds)
