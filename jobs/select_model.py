"""`spark-submit jobs/select_model.py …` takes the arguments of `spark-em select`.

A script named select.py would shadow the standard library's module `select`.
"""

import sys

from spark_em.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["select", *sys.argv[1:]]))
