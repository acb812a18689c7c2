"""Running a function in the two halves that its pause divides it into."""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.runtime.executable import Executable, Shapes, Sized, Timings
from ferrule.runtime.storage import Storage
from ferrule.target.backend import Data


@dataclass(frozen=True, eq=False)
class Paused:
    """A run whose first half is done. What the second needs lies in the arena while this is the site's `paused`."""

    sized: Sized
    versions: dict[Storage, int]
    """Those of the storages that the run only reads."""

    def changed(self) -> list[Storage]:
        """The storages that no longer hold what the first half read."""
        return [storage for storage, version in self.versions.items() if storage.version != version]


class PausingExecutable(Executable):
    @property
    def early_written(self) -> list[Storage]:
        """The storages that the first half changes."""
        assert self.function.pause
        return [self._storages[number] for number in self.function.updates.keys() - self.function.pause.states]

    def run(self, inputs: Sequence[Data], timings: Timings | None = None) -> list[Data]:
        """Run the first half, and leave what `finish` takes in the site's `paused`."""
        with self._guard.held:
            outputs, written = super().run(inputs, timings), self.function.updates
            assert self._current
            versions = {storage: storage.version for n, storage in enumerate(self._storages) if n not in written}
            self.site.paused = Paused(self._current, versions)
        return outputs

    def finish(self, inputs: Sequence[Data], timings: Timings | None = None) -> list[Data]:
        """Run the second half of the site's paused run, whose storages must not have changed."""
        with self._guard.held:
            paused, self.site.paused = self.site.paused, None
            assert isinstance(paused, Paused) and paused.sized is self._current
            plan, rest = paused.sized.plan, paused.sized.rest
            assert rest and plan.program.rest
            if plan.visits != self._guard.visits:
                plan.gather()
            self._clock.ticks += 1
            if timings is not None or self.site.settings.debug:
                return self._time(rest, plan.program.rest, paused.sized.sizes, inputs, timings)[0]
            if inputs or plan.program.rest.output_bytes:
                return rest.run(inputs)[0]
            rest.start()  # The caller can set up the update while a GPU works.
            return []

    def _switch_to(self, shapes: Shapes) -> Sized:
        sized = super()._switch_to(shapes)
        assert sized.rest
        self.site.paused = None
        sized.rest.warm_up()  # It may overwrite the arena, so it cannot wait until the first half has run.
        return sized
