"""Lets any reusable timer decorate a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Decorating:
    __slots__ = ()

    def __call__(self: Any, function: Function) -> Function:
        """Times each call of `function`, an `async def` to its finish. A generator is refused."""
        if isinstance(function, staticmethod | classmethod):
            return cast(Function, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"a timer decorates a function, not {type(function).__name__}")
        # An object that is called like a function has its body in `__call__`.
        bodies = (function, type(function).__call__)
        if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in bodies):
            raise TypeError(
                "a generator cannot be decorated, since its work happens after it returns; "
                "use `with` inside it"
            )
        if any(map(inspect.iscoroutinefunction, bodies)):

            @functools.wraps(function)
            async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
                with self:
                    return await function(*args, **kwargs)

            return cast(Function, timed_coroutine)

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(Function, timed)
