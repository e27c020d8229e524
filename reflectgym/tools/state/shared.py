"""State that can't be given to each episode is watched, so that no episode is scored on another's."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from reflectgym.errors import InputError
from reflectgym.tools.running import Scope, setting_up
from reflectgym.tools.state.variables import SHARED, Variable, Variables


class Watch:
    """Stops the run when an episode's call finds a variable as another episode left it."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Variable] = {}  # each changed variable, as it was before any change
        self._calls: list[tuple[Scope, set[Scope]]] = []  # those under way, and whose ran beside them
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Watch, ()  # another process has other variables

    @contextmanager
    def over(self, scope: Scope, read: Callable[[], Variables]) -> Iterator[None]:
        """Watch one call. `read` gives the shared variables that it can reach."""
        left: dict[Hashable, Variable] = scope.changed
        call: tuple[Scope, set[Scope]] = (scope, {scope})
        with self._lock:
            for other, beside in self._calls:
                beside.add(scope)
                call[1].add(other)
            self._calls.append(call)
        try:
            with setting_up():
                before = read()
            for key, variable in before.items():
                if variable.leaked:
                    raise _leak(variable)
                for name in (key, id(variable.value)):
                    if (expected := left.get(name) or self._first.get(name)) is not None:
                        if expected.digest != variable.digest:
                            raise _leak(variable)
                        break
            try:
                yield
            finally:
                with setting_up():
                    self._note(before, read(), left, call[1])
        finally:
            with self._lock:
                self._calls = [other for other in self._calls if other is not call]

    def _note(
        self, before: Variables, after: Variables, left: dict[Hashable, Variable], callers: set[Scope]
    ) -> None:
        for key, new in after.items():
            if (old := before.get(key)) is None or old.digest == new.digest:
                continue
            if len(callers) > 1:
                raise _leak(new)
            # Another tool may know the same object by another name.
            for name in (key, id(new.value)) if new.value is old.value else (key,):
                self._first.setdefault(name, old)
                left[name] = new


def _leak(variable: Variable) -> InputError:
    where = f" of {variable.module.partition('@')[0]}" if variable.module else ""
    return InputError(
        f"Episodes share {variable.name}{where}, and a tool changes it, so one episode's score would depend "
        "on another's calls. Keep that state in the file of tools itself, in a class (file.py:Class), "
        "or make it anew in episode_tools. If it can't change a result, as a cache can't, "
        f'put {SHARED} = ["NAME"] in its module.'
    )
