"""A pytest plugin that makes every operator do its work twice, to try the regression run."""

import roikernels


def _twice(function):
    def slowed(*arguments, **options):
        function(*arguments, **options)
        return function(*arguments, **options)

    return slowed


def pytest_configure():
    for name in roikernels.__all__:
        if name.endswith("_backward") and hasattr(roikernels, name.removesuffix("_backward")):
            for each in (name, name.removesuffix("_backward")):
                setattr(roikernels, each, _twice(getattr(roikernels, each)))
