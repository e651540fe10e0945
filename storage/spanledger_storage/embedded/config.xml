<clickhouse>
    <timezone>UTC</timezone>
    <mlock_executable>false</mlock_executable>

    <!-- The limit is on this process, not on the container that it shares with the collector. -->
    <max_server_memory_usage>800000000</max_server_memory_usage>
    <memory_worker_use_cgroup>false</memory_worker_use_cgroup>
    <memory_worker_dynamic_hard_limit>false</memory_worker_dynamic_hard_limit>
    <memory_worker_purge_dirty_pages_threshold_ratio>0.1</memory_worker_purge_dirty_pages_threshold_ratio>
    <merges_mutations_memory_usage_soft_limit>100000000</merges_mutations_memory_usage_soft_limit>

    <mark_cache_size>16777216</mark_cache_size>
    <index_mark_cache_size>4194304</index_mark_cache_size>
    <primary_index_cache_size>16777216</primary_index_cache_size>
    <statistics_cache_size>4194304</statistics_cache_size>
    <query_condition_cache_size>4194304</query_condition_cache_size>
    <compiled_expression_cache_size>4194304</compiled_expression_cache_size>
    <columns_cache_size>0</columns_cache_size>

    <max_thread_pool_free_size>16</max_thread_pool_free_size>
    <background_pool_size>1</background_pool_size>
    <background_merges_mutations_concurrency_ratio>3</background_merges_mutations_concurrency_ratio>
    <background_schedule_pool_size>4</background_schedule_pool_size>
    <!-- When the pool is full, a table retries after 0.1 s. The default adds a random delay of up to a second,
         which an erasure would incur once for every three parts. -->
    <background_processing_pool_task_sleep_seconds_when_no_work_random_part>0</background_processing_pool_task_sleep_seconds_when_no_work_random_part>
    <merge_tree>
        <!-- The defaults assume a pool of 32, and would never let a mutation or a large merge start. -->
        <number_of_free_entries_in_pool_to_execute_mutation>1</number_of_free_entries_in_pool_to_execute_mutation>
        <number_of_free_entries_in_pool_to_lower_max_size_of_merge>2</number_of_free_entries_in_pool_to_lower_max_size_of_merge>
        <number_of_free_entries_in_pool_to_execute_optimize_entire_partition>2</number_of_free_entries_in_pool_to_execute_optimize_entire_partition>
    </merge_tree>
</clickhouse>
