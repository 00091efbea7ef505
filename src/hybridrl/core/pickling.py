"""Pickle a user's functions and classes for another process."""

import annotationlib
import io
import types
from typing import Any

import cloudpickle


def pickle_with_closures(value: Any) -> bytes:
    """Pickle `value`, including lambdas, closures and classes that another process cannot import."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle evaluates annotations, which may name what is imported only for a type checker."""
        if isinstance(value, annotationlib.ForwardRef):  # Otherwise its module's globals are pickled.
            return annotationlib.ForwardRef, (value.__forward_arg__,)
        try:
            return super().reducer_override(value)
        except NameError:
            if not isinstance(value, types.FunctionType):
                raise
        annotate = value.__annotate__
        value.__annotations__ = annotationlib.get_annotations(value, format=annotationlib.Format.STRING)
        try:
            return super().reducer_override(value)
        finally:
            value.__annotate__ = annotate
