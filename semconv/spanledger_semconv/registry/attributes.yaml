groups:
  - id: registry.spanledger.event
    type: attribute_group
    display_name: Events
    brief: Events.
    attributes:
      - id: spanledger.event.type
        type:
          members:
            - id: policy
              value: policy
              stability: development
              brief: A rule, hook or guardrail made a decision about a tool call.
            - id: approval
              value: approval
              stability: development
              brief: An approver responded to an approval request.
            - id: effect
              value: effect
              stability: development
              brief: A tool was executed.
            - id: commit
              value: commit
              stability: development
              brief: A version was published outside the workspace.
            - id: checkpoint
              value: checkpoint
              stability: development
              brief: A workspace state was saved or restored.
            - id: verification
              value: verification
              stability: development
              brief: A check passed or failed on one version of the work.
            - id: delegation
              value: delegation
              stability: development
              brief: Work was delegated to another agent.
            - id: artifact
              value: artifact
              stability: development
              brief: An output was produced and stored outside the log.
            - id: run_start
              value: run.start
              stability: development
              brief: A run started.
            - id: run_end
              value: run.end
              stability: development
              brief: A run ended.
        stability: development
        brief: >-
          The type of the event. This key makes a span, span event or log record an audit event, and is the
          only required one.
        requirement_level: required
      - id: spanledger.event.id
        type: string
        stability: development
        brief: >-
          A stable id for the event. An event that reuses an id with different content is stored and reported
          as a conflict.
        examples: ["5f0c6b1e"]
      - id: spanledger.event.producer
        type: string
        stability: development
        brief: >-
          The id of the producer that assigned the sequence number. A producer that restarts its sequence must
          use a new id.
        examples: ["worker-7f3a"]
      - id: spanledger.event.sequence
        type: int
        stability: development
        brief: >-
          The producer's sequence number. It increases by one for each event, so a gap indicates a lost event.
        examples: [3]
      - id: spanledger.event.depends_on
        type: string[]
        stability: development
        brief: The ids of the events that caused this one.
        examples: [["5f0c6b1e"]]
      - id: spanledger.event.status
        type:
          members:
            - id: ok
              value: ok
              stability: development
              brief: The operation succeeded, or the verification passed.
            - id: error
              value: error
              stability: development
              brief: The operation or the verification failed.
            - id: unknown
              value: unknown
              stability: development
              brief: The operation started, and the emitter does not know its result.
        stability: development
        brief: The result of the operation. If it is absent, the span's status is used.
      - id: spanledger.event.duration
        type: int
        stability: development
        brief: Nanoseconds from the record's timestamp to the end of the operation. Not needed on a span.
        examples: [250000000]

  - id: registry.spanledger.run
    type: attribute_group
    display_name: Runs and tasks
    brief: Runs and tasks.
    attributes:
      - id: spanledger.run.id
        type: string
        stability: development
        brief: >-
          The id of the run. If it is absent, the session or conversation id is used, and then the trace id.
        examples: ["run-42"]
      - id: spanledger.run.outcome
        type:
          members:
            - id: success
              value: success
              stability: development
              brief: The task was completed.
            - id: partial
              value: partial
              stability: development
              brief: Part of the task was completed.
            - id: failure
              value: failure
              stability: development
              brief: The task was not completed.
            - id: escalated
              value: escalated
              stability: development
              brief: The agent escalated the task to a person.
            - id: cancelled
              value: cancelled
              stability: development
              brief: The run was stopped externally.
        stability: development
        brief: The outcome of the run's task.
      - id: spanledger.run.takeover
        type: boolean
        stability: development
        brief: Whether a person took control of the run.
      - id: spanledger.task.id
        type: string
        stability: development
        brief: The id of the task. Runs with the same task id are repeated attempts.
        examples: ["TICKET-1234"]
      - id: spanledger.task.family
        type: string
        stability: development
        brief: The category of the task. Use a small set of values.
        examples: ["bugfix"]
      - id: spanledger.task.risk
        type: string
        stability: development
        brief: The task's risk class.
        examples: ["high"]
      - id: spanledger.task.value_usd
        type: double
        stability: development
        brief: The value of completing the task, in US dollars.
        examples: [40.0]
      - id: spanledger.task.loss_usd
        type: double
        stability: development
        brief: The loss caused by the run's errors, in US dollars.
        examples: [12.5]
      - id: spanledger.task.labor_saved_minutes
        type: double
        stability: development
        brief: The minutes that a person would have needed for the completed work.
        examples: [30.0]
      - id: spanledger.task.human_minutes
        type: double
        stability: development
        brief: The minutes that people spent approving, reviewing and repairing this run.
        examples: [4.0]
      - id: spanledger.harness.version
        type: string
        stability: development
        brief: The version of the agent's prompts, tools and control loop.
        examples: ["2.3.1"]
      - id: spanledger.repository.size
        type: int
        stability: development
        brief: The number of files in the repository that the task works on.
        examples: [1800]

  - id: registry.spanledger.identity
    type: attribute_group
    display_name: Identities
    brief: Identities.
    attributes:
      - id: spanledger.actor.id
        type: string
        stability: development
        brief: >-
          The identity that performs the action. On a decision or an approval, the identity that it applies
          to.
        examples: ["agent:deployer"]
        annotations:
          spanledger:
            identity: true
      - id: spanledger.approver.id
        type: string
        stability: development
        brief: The identity that responded to the approval request.
        examples: ["reviewer@example.com"]
        annotations:
          spanledger:
            identity: true

  - id: registry.spanledger.decision
    type: attribute_group
    display_name: Decisions and approvals
    brief: Decisions and approvals.
    attributes:
      - id: spanledger.decision.id
        type: string
        stability: development
        brief: >-
          The id that links a decision, its approval and its effect. If it is absent, the tool call id links
          them within a run.
        examples: ["d-81c2"]
      - id: spanledger.decision.outcome
        type:
          members:
            - id: allow
              value: allow
              stability: development
              brief: The call may run.
            - id: deny
              value: deny
              stability: development
              brief: The call must not run.
            - id: require_approval
              value: require_approval
              stability: development
              brief: The call may run only after it is approved.
        stability: development
        brief: The outcome of the decision.
      - id: spanledger.decision.decided_by
        type:
          members:
            - id: person
              value: person
              stability: development
              brief: A person decided.
            - id: policy
              value: policy
              stability: development
              brief: A rule or a program decided.
        stability: development
        brief: Whether a person or a policy made the decision. Omit it if that is unknown.
      - id: spanledger.policy.name
        type: string
        stability: development
        brief: The name of the rule or guardrail that made the decision.
        examples: ["protected-branches"]
      - id: spanledger.policy.version
        type: string
        stability: development
        brief: >-
          On a decision, the version of the policy that made it. On an effect, the version in force when it
          ran.
        examples: ["v12"]
      - id: spanledger.policy.concern
        type:
          members:
            - id: privilege
              value: privilege
              stability: development
              brief: The call requested more privileges than the task needs.
            - id: injection
              value: injection
              stability: development
              brief: The input appeared to be a prompt injection.
            - id: data_flow
              value: data_flow
              stability: development
              brief: The call would send data to a prohibited destination.
        stability: development
        brief: The kind of risk that the policy detected.
      - id: spanledger.approval.standing
        type: boolean
        stability: development
        brief: Whether the approval covers more than one call.
      - id: spanledger.approval.expires
        type: int
        stability: development
        brief: The expiry time of the approval, in nanoseconds since the Unix epoch.
        examples: [1798761600000000000]
      - id: spanledger.arguments.digest
        type: string
        stability: development
        brief: "`sha256:` and the hex SHA-256 of the call's arguments as RFC 8785 JSON."
        examples: ["sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"]
      - id: spanledger.resource.version
        type: string
        stability: development
        brief: >-
          The version that a decision is bound to, an effect acted on, a verification checked or a commit
          published.
        examples: ["9fceb02"]

  - id: registry.spanledger.effect
    type: attribute_group
    display_name: Effects
    brief: Effects.
    attributes:
      - id: spanledger.effect.action
        type: string
        stability: development
        brief: The operation that was performed, without its arguments.
        examples: ["aws s3 rb"]
      - id: spanledger.effect.targets
        type: string[]
        stability: development
        brief: The affected resources, as paths, ARNs, or URIs without credentials or query.
        examples: [["s3://old-reports"]]
      - id: spanledger.tool.provider
        type: string
        stability: development
        brief: The server or vendor that provides the tool.
        examples: ["storage-mcp"]
      - id: spanledger.tool.version
        type: string
        stability: development
        brief: The tool's version.
        examples: ["1.4.0"]
      - id: spanledger.state.before
        type: string
        stability: development
        brief: The version of the workspace before the event. It can include uncommitted changes.
        examples: ["9fceb02"]
      - id: spanledger.state.after
        type: string
        stability: development
        brief: >-
          The version of the workspace after the event, or the version that a checkpoint saved or restored.
        examples: ["9fceb02+dirty.1a2b"]
      - id: spanledger.cost.usd
        type: double
        stability: development
        brief: The cost of the event, in US dollars.
        examples: [0.02]

  - id: registry.spanledger.reference
    type: attribute_group
    display_name: References to content
    brief: References to content.
    attributes:
      - id: spanledger.input.refs
        type: string[]
        stability: development
        brief: Content hashes or locators of the inputs.
        examples: [["s3://tasks/1234/input.json"]]
      - id: spanledger.output.refs
        type: string[]
        stability: development
        brief: Content hashes or locators of the outputs.
        examples: [["s3://artifacts/report.html"]]
      - id: spanledger.payload.ref
        type: string
        stability: development
        brief: A locator of the vendor's raw payload, which is stored outside the log.
        examples: ["s3://payloads/5f0c6b1e"]
      - id: spanledger.data.classification
        type: string
        stability: development
        brief: The sensitivity class of the event's content.
        examples: ["confidential"]

  - id: registry.spanledger.result
    type: attribute_group
    display_name: Verifications, delegations and checkpoints
    brief: Verifications, delegations and checkpoints.
    attributes:
      - id: spanledger.verifier.name
        type: string
        stability: development
        brief: The name of the check that ran.
        examples: ["unit-tests"]
      - id: spanledger.delegation.target
        type: string
        stability: development
        brief: The agent that the work was delegated to.
        examples: ["reviewer"]
      - id: spanledger.delegation.run_id
        type: string
        stability: development
        brief: The id of the run in which the target agent does the work, if that is a separate run.
        examples: ["run-43"]
      - id: spanledger.checkpoint.restored
        type: boolean
        stability: development
        brief: True if the run restored this checkpoint, and false or absent if it saved it.

  - id: registry.spanledger.record
    type: attribute_group
    display_name: Set by the collector
    brief: Set by the collector.
    attributes:
      - id: spanledger.record.repairs
        type: string
        stability: development
        brief: The changes that the collector made in order to store the span or log record.
        examples: ["value shortened"]
