"""`python -m hf_parallel script.py --parallel_config SPEC ...`"""

import sys

from hf_parallel.cli.runner import run_script

if __name__ == "__main__":
    run_script(sys.argv[1:])
