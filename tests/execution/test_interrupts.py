import itertools

from spark_em.execution.spark.session import find_interrupt


def chain_errors(*errors):
    for earlier, later in itertools.pairwise(errors):
        later.__context__ = earlier
    return errors[-1]


def test_interrupt_is_found_behind_cleanup_errors():
    interrupt = KeyboardInterrupt()
    assert find_interrupt(chain_errors(interrupt, OSError(), RuntimeError()), None) is interrupt


def test_interrupt_that_the_caller_is_handling_is_ignored():
    interrupt = KeyboardInterrupt()
    assert find_interrupt(chain_errors(interrupt, OSError()), interrupt) is None
