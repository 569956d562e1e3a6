"""The levels of a DataFrame's columns: found in each partition, and merged by a tree."""

import functools
from collections.abc import Sequence

from pyspark.sql import DataFrame

from spark_em.data.spark import tasks
from spark_em.execution.spark import session
from spark_em.execution.spark.messages import MESSAGE_SCHEMA, collect_messages

#: The assumed size of a categorical value, in units of 8 bytes.
_VALUES_PER_CATEGORY = 4
#: The tasks in each stage of the tree. With 1,024 partitions, each task merges 32 sets.
_CLUSTER_MERGE_TASK_COUNTS = (32, 1)
#: A local master has few partitions, and each further stage would only add its overhead.
_LOCAL_MERGE_TASK_COUNTS = (1,)


def collect_levels(
    frame: DataFrame, names: Sequence[str], max_count: int, split_words: bool
) -> list[set[str]]:
    """Return the levels of each column of `frame`. The driver receives one set for each."""
    spark = frame.sparkSession
    is_local = session.get_local_core_count(spark) is not None
    find_levels = functools.partial(tasks.find_partition_levels, names, max_count, split_words)
    merge_levels = functools.partial(tasks.merge_levels, len(names), max_count)
    with (
        session.tag_jobs(spark, "spark-em categories"),
        session.disable_batch_byte_limit(spark, _VALUES_PER_CATEGORY * len(names)),
    ):
        messages = session.map_arrow(frame, find_levels, MESSAGE_SCHEMA)
        for task_count in _LOCAL_MERGE_TASK_COUNTS if is_local else _CLUSTER_MERGE_TASK_COUNTS:
            groups = messages.repartition(task_count, "partition")
            messages = session.map_arrow(groups, merge_levels, MESSAGE_SCHEMA)
        roots = collect_messages(messages, list)
    return roots[0][1] if roots else [set() for _ in names]
