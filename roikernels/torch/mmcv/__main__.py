"""Runs a script with mmcv's extension supplied: `python -m roikernels.torch.mmcv script.py`."""

import os
import runpy
import sys

from roikernels.torch.mmcv import install

_USAGE = "usage: python -m roikernels.torch.mmcv SCRIPT [ARGUMENT ...]"


def main() -> None:
    arguments = sys.argv[1:]
    # torch.distributed.launch, which OpenMMLab's dist_train.sh uses, puts this before the script.
    if len(arguments) > 1 and arguments[0].startswith(("--local-rank=", "--local_rank=")):
        arguments[:2] = arguments[1], arguments[0]
    if arguments[:1] in (["-h"], ["--help"]):
        return print(_USAGE)
    if not arguments or not os.path.isfile(arguments[0]):
        sys.exit(
            f"{_USAGE}\nSCRIPT must be a file" + (f", got {arguments[0]!r}" if arguments else "")
        )
    sys.argv[:] = arguments
    if not sys.flags.safe_path:  # Python itself does this for a script.
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
    install()
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
