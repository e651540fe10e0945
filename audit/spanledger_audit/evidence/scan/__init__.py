"""Joins a whole log with only one partition of its records in memory at a time.

A *batch* is a group of records with the same trace and run tags, stored in a spill file. A *partition* is all
the batches that transitively share a tag. No run spans two partitions, so each can be joined separately.

The first pass reads the log, writes the batches (`batches`) and indexes them (`partition_index`). The second
joins each partition. `parallel` distributes that pass, with the checks, over worker processes.

The entry points are in `stream`, which does not verify the log, and `verified`, which does.
"""
