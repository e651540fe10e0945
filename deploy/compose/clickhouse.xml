<clickhouse>
    <!-- More verbose levels log query text, which can name a run that is later erased. -->
    <logger><level>warning</level></logger>
    <text_log remove="1"/>
    <send_crash_reports><enabled>false</enabled></send_crash_reports>
</clickhouse>
