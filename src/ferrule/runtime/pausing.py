"""Running a function in the two halves that its pause divides it into."""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.runtime.executable import Executable, Sized, Timings, signatures
from ferrule.runtime.storage import Storage
from ferrule.target.backend import Data, Signature


@dataclass(frozen=True)
class Paused:
    """A run whose first half is done. What the second needs lies in the site's arena, until anything else uses that."""

    executable: "PausingExecutable"
    sized: Sized
    versions: dict[Storage, int]
    """Those of the storages that the run only reads."""

    @property
    def is_intact(self) -> bool:
        return self.executable.site.paused is self

    @property
    def awaited(self) -> list[Signature]:
        """The inputs of the second half."""
        function = self.executable.function
        return signatures(function.inputs[len(function.early_inputs) :], self.sized.sizes)

    def changed(self) -> list[Storage]:
        """The storages that no longer hold what the first half read."""
        return [storage for storage, version in self.versions.items() if storage.version != version]


class PausingExecutable(Executable):
    def start(self, inputs: Sequence[Data], timings: Timings | None = None) -> tuple[list[Data], Paused]:
        """Run the first half. Returns its outputs, and what `finish` takes."""
        with self._guard.held:
            outputs = self.run(inputs, timings)
            assert self._current is not None
            written = self.function.updates
            versions = {storage: storage.version for n, storage in enumerate(self._storages) if n not in written}
            self.site.paused = paused = Paused(self, self._current, versions)
        return outputs, paused

    def finish(self, paused: Paused, inputs: Sequence[Data], timings: Timings | None = None) -> list[Data]:
        """Run the second half of a run that is intact, and whose storages have not changed."""
        with self._guard.held:
            plan, rest = paused.sized.plan, paused.sized.rest
            assert paused.is_intact and rest and plan.program.rest
            if plan.visits != self._guard.visits:
                plan.gather()
            self.site.paused = None
            self._clock.ticks += 1
            if timings is None and not self.site.settings.debug:
                return rest.run(inputs)[0]
            return self._time(rest, plan.program.rest, paused.sized.sizes, inputs, timings)[0]

    def _switch_to(self, shapes: tuple[tuple[int, ...], ...]) -> Sized:
        self.site.paused = None  # Warming up may overwrite the arena.
        sized = super()._switch_to(shapes)
        assert sized.rest
        sized.rest.warm_up()
        return sized
