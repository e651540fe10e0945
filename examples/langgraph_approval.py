"""Records who answered a LangGraph interrupt(), which LangGraph's own telemetry does not report.

On resume, LangGraph re-executes the interrupted node from its first line. The decision, the approval and the
effect therefore have separate nodes, so each is recorded once, even if another process resumes the graph.
"""

import sys
import uuid
from dataclasses import asdict
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

from spanledger_semconv.recorder import Decision, Recorder, Run

TOOL = "delete_bucket"


class State(TypedDict, total=False):
    arguments: dict[str, str]
    decision: dict[str, Any]


def build_graph(recorder: Recorder, buckets: set[str]) -> StateGraph[State]:
    def get_run(config: RunnableConfig) -> Run:
        return recorder.run(config["configurable"]["thread_id"], actor="agent:janitor")

    def evaluate_policy(state: State, config: RunnableConfig) -> State:
        return {"decision": asdict(get_run(config).decision(TOOL, state["arguments"], "require_approval"))}

    def request_approval(state: State, config: RunnableConfig) -> State:
        response = interrupt({"tool": TOOL, "arguments": state["arguments"]})
        decision = Decision(**state["decision"])
        approval = get_run(config).approval(decision, approver=response["approver"], allow=response["allow"])
        return {"decision": asdict(approval)}

    def execute_tool(state: State, config: RunnableConfig) -> State:
        decision, arguments = Decision(**state["decision"]), state["arguments"]
        if decision.allowed:
            with get_run(config).effect(
                TOOL, arguments, decision=decision, targets=f"s3://{arguments['name']}"
            ):
                buckets.remove(arguments["name"])
        return {}

    graph = StateGraph(State).add_sequence([evaluate_policy, request_approval, execute_tool])
    return graph.add_edge(START, "evaluate_policy").add_edge("execute_tool", END)


def main() -> None:
    thread_id = uuid.uuid4().hex
    config: RunnableConfig = {"configurable": {"thread_id": thread_id}}
    with Recorder() as recorder, recorder.run(thread_id, actor="agent:janitor"):
        graph = build_graph(recorder, {"old-reports"}).compile(checkpointer=InMemorySaver())
        graph.invoke({"arguments": {"name": "old-reports"}}, config)
        # Take the approver from your application's signed-in user, never from the model or a form field.
        response = {"approver": "reviewer@example.com", "allow": "--deny" not in sys.argv}
        graph.invoke(Command(resume=response), config)
    print(thread_id)


if __name__ == "__main__":
    main()
