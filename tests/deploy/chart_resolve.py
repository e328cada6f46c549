"""Run in a release's environment. Reads command lines with their variables, and prints why SGLang refuses each."""

import json
import os
import sys
from unittest import mock

from sglang.srt.server_args import prepare_server_args

HOPPER = mock.patch("torch.cuda.get_device_capability", return_value=(9, 0))  # SGLang asks, for sparse attention


def refusal(words, variables):
    """The checks that SGLang makes before it starts any process."""
    try:
        with mock.patch.dict(os.environ, variables), HOPPER:
            args = prepare_server_args(words)
            if hasattr(args, "resolve_once"):  # older releases resolve as they parse
                args.resolve_once()
            args.check_server_args()
    except (AssertionError, ValueError) as error:
        return str(error) or "a failed assertion"
    except SystemExit:
        return "the parser exited"
    return None


if __name__ == "__main__":
    print(json.dumps({name: refusal(*case) for name, case in json.load(sys.stdin).items()}))
