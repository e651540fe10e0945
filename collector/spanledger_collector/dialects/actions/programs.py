"""The known programs and their subcommands and options.

Apart from program names and locators, the subcommands listed here are the only words of a command that can
reach the audit log.
"""

import re
from typing import Literal

from msgspec import Struct

from spanledger_collector.dialects.actions.options import (
    OptionSpec,
    make_option_spec,
    parse_option_set,
    parse_word_set,
)


class ProgramSpec(Struct, frozen=True):
    subcommands: frozenset[str] = frozenset()
    subcommand_depth: int = 1  # how many subcommands may follow each other
    # How operands become targets: as file paths, as remote addresses, only if they are ARNs or storage URIs
    # ("cloud"), or never ("text").
    operand_kind: Literal["paths", "remotes", "cloud", "text"] = "cloud"
    skipped_operand_count: int = 0  # leading operands that are not files, such as a mode or a pattern
    options: OptionSpec = OptionSpec()
    operand_options: frozenset[str] = frozenset()  # options whose value counts as an operand
    path_subcommands: frozenset[str] = frozenset()  # subcommands whose operands are paths
    remote_subcommands: frozenset[str] = frozenset()  # subcommands whose operands may be remote addresses


def _make_file_program(
    flags: str,
    value_options: str = "",
    operand_options: str = "",
    suffix_options: str = "",
    skipped_operand_count: int = 0,
) -> ProgramSpec:
    options = make_option_spec(f"{flags} --verbose", f"{value_options} {operand_options}", suffix_options)
    return ProgramSpec(
        operand_kind="paths",
        skipped_operand_count=skipped_operand_count,
        options=options,
        operand_options=parse_option_set(operand_options),
    )


def _make_subcommand_program(subcommands: str, value_options: str = "", depth: int = 1) -> ProgramSpec:
    return ProgramSpec(
        parse_word_set(subcommands), depth, options=make_option_spec(value_options=value_options)
    )


def _make_network_client(flags: str, value_options: str, operand_options: str = "") -> ProgramSpec:
    options = make_option_spec(f"{flags} --quiet --verbose", f"{value_options} {operand_options}")
    return ProgramSpec(
        operand_kind="remotes", options=options, operand_options=parse_option_set(operand_options)
    )


SHELLS = parse_word_set("sh bash zsh dash ksh ash fish")
SHELL_OPTIONS = make_option_spec(
    "-abcefhilmnpsuvxBCEHPT --login --noprofile --norc --posix --no-rcs", "-oO --rcfile --init-file"
)
# Builtins that only affect the shell's state or control flow, and are not recorded as actions.
IGNORED_BUILTINS = parse_word_set(
    """cd pushd popd export set unset local declare readonly true false : [ test for case select
    exit return shift break continue builtin command exec time"""
)

# The arguments, one per line, with which a program changes files or resources that do not become targets.
UNREAD_TARGET_ARGUMENTS = {
    program: re.compile(pattern, re.MULTILINE)
    for program, pattern in {
        **dict.fromkeys(parse_word_set("tar zip unzip gzip gunzip wget"), ""),
        "dd": r"^[io]f=",
        "curl": r"^(?:-[a-zA-Z#]*[cDKoOT]|--(?:output|remote-name|upload-file|config|dump-header|cookie-jar))"
        r"(?!\n(?:/dev/null|-)$)",
        "sort": r"^-[a-zA-Z]*o|^--output",
        "yq": r"^-[a-zA-Z]*i|^--in-?place",
        "awk": r"\bprintf?\b[^;}]{0,256}>|^inplace$",
        "aws": r"^--cli-input|\bfileb?://",
        "gcloud": r"^--flags-file",
        "git": r"^--(?:pathspec-from-file|work-tree|output)",
    }.items()
}

# Verbs that start an AWS operation, as in `delete-bucket`
AWS_VERBS = parse_word_set("""
    abort accept add admin allocate apply assign associate assume attach authorize batch cancel change
    complete copy create deactivate decrypt delete deploy deregister describe detach disable
    disassociate enable encrypt execute export filter generate get head import invoke list modify
    publish purge put query reboot receive register release remove replace request reset restore
    revoke rotate run scan schedule send set start stop tag terminate untag update upload wait ls cp
    mv rm mb rb sync presign login tail""")

_COMMON_SUBCOMMANDS = """
    add apply build copy cp create delete deploy describe destroy diff disable down edit enable exec
    export get import info init inspect install kill list login logout logs ls mv prune pull push
    remove reset restart rm run set show start status stop sync tag test uninstall up update upgrade
    view"""
_PACKAGE_MANAGER = _make_subcommand_program(
    """
    add audit build check ci clean exec fmt generate get init install link list lock mod outdated pip
    publish purge remove run show start sync test tool uninstall unpublish update upgrade venv vet
    clippy"""
)
_CONTAINER_TOOL = _make_subcommand_program(
    f"{_COMMON_SUBCOMMANDS} compose container image images network ps rmi system volume",
    "-f -H -p -c --context --file",
    2,
)
_KUBERNETES = _make_subcommand_program(
    f"""
    {_COMMON_SUBCOMMANDS} annotate cordon drain label patch port-forward replace rollout scale taint
    undo configmap cronjob deployment deployments job namespace node nodes ns pod pods pv pvc secret
    secrets service statefulset""",
    "-n -f -l -o -c -s -p --namespace --context --kubeconfig --server",
    2,
)
_TERRAFORM = _make_subcommand_program(
    "apply destroy fmt import init list mv output plan refresh rm show state taint validate workspace",
    "-var",
    2,
)

PROGRAMS: dict[str, ProgramSpec] = {
    **dict.fromkeys(
        parse_word_set("rm rmdir unlink"),
        _make_file_program(
            "-dfiprvIPR --dir --force --parents --recursive --no-preserve-root --one-file-system"
        ),
    ),
    "cat": _make_file_program("-benstuvAET --number --show-all"),
    "tee": _make_file_program("-aip --append"),
    "wc": _make_file_program("-clmwL --bytes --chars --lines --words"),
    "file": _make_file_program("-bhikzIL --brief --mime --mime-type --mime-encoding"),
    **dict.fromkeys(parse_word_set("realpath readlink"), _make_file_program("-efmnqsvzLP --canonicalize")),
    "stat": _make_file_program("-lxL --dereference", "-cf --format --printf"),
    "du": _make_file_program(
        "-abchkmsxHLS --apparent-size --human-readable --summarize", "-dtB --exclude --max-depth"
    ),
    "tree": _make_file_program("-adfhilpsCDF --dirsfirst --du --gitignore --noreport --prune", "-ILP"),
    **dict.fromkeys(
        parse_word_set("cp mv ln"),
        _make_file_program(
            """-abdfhilnprsuvxFHLPRT --archive --backup --force --no-clobber --parents --preserve --recursive
            --reflink --symbolic --update""",
            "-S --suffix",
            "-t --target-directory",
        ),
    ),
    **dict.fromkeys(
        parse_word_set("chmod chown chgrp"),
        _make_file_program("-cfhvHLPR --recursive", skipped_operand_count=1),
    ),
    **dict.fromkeys(
        parse_word_set("head tail"),
        _make_file_program("-0123456789fqrvzF --follow --quiet --retry", "-cns --bytes --lines"),
    ),
    **dict.fromkeys(
        parse_word_set("shred truncate"),
        _make_file_program("-cfuvxz --force --remove --zero", "-ns --iterations --size"),
    ),
    "ls": _make_file_program(
        """-1@abcdefghiklmnopqrstuvxABCFGHLNOQRSUXZ --all --almost-all --color --full-time
        --group-directories-first --human-readable --recursive""",
        "-wI --hide --ignore",
    ),
    "mkdir": _make_file_program("-pvZ --parents", "-m --mode"),
    "touch": _make_file_program("-acfhm --no-create", "-drt --date"),
    "sed": _make_file_program(
        "-nrsuzE --in-place --null-data --posix --quiet --regexp-extended --separate --silent",
        "-ef --expression --file",
        suffix_options="-i",
    ),
    "ssh": ProgramSpec(operand_kind="text"),
    "scp": _make_file_program("-346pqrvABCORT", "-ciloFJPS"),
    "rsync": _make_file_program(
        """-acdghiklmnopqrtuvxzACDEHKLOPRSWX --archive --checksum --compress --delete --delete-after
        --delete-before --delete-excluded --dry-run --human-readable --ignore-existing --inplace --partial
        --progress --recursive --remove-source-files --stats --update""",
        "-ef --exclude --filter --include --rsh",
    ),
    # These have no targets: their operands are text, or a pattern that is easily mistaken for a file.
    **dict.fromkeys(
        parse_word_set("echo printf grep egrep rg ag awk jq yq tr expr read logger redis-cli"),
        ProgramSpec(operand_kind="text"),
    ),
    "curl": _make_network_client(
        """-#046fgijklnqsvGIJLNORSZ --compressed --create-dirs --fail --fail-with-body --get --globoff --head
        --http1.1 --http2 --include --insecure --location --netrc --no-buffer --no-progress-meter
        --progress-bar --remote-name --retry-all-errors --retry-connrefused --show-error --silent
        --tlsv1.2""",
        "-bcdemouwxACDEFHKTUX --form --json --output --proxy --referer",
        "--url",
    ),
    "wget": _make_network_client(
        "-46bckmpqrvNS --continue --no-check-certificate --no-verbose --recursive --show-progress --spider",
        "-enotOPTU --referer",
    ),
    **dict.fromkeys(
        parse_word_set("psql pg_dump"), _make_network_client("-1lqstwxAX", "-cfhpvFU", "-d --dbname")
    ),
    **dict.fromkeys(parse_word_set("mysql mongosh"), _make_network_client("", "-epu --eval --execute")),
    "git": ProgramSpec(
        parse_word_set("""
            add am apply bisect blame branch checkout cherry-pick clean clone commit config diff fetch
            gc grep init log ls-files ls-remote merge mv pull push rebase reflog remote reset restore
            rev-parse revert rm show stash status submodule switch tag worktree"""),
        options=make_option_spec(
            """-afknpqruvANW --all --bare --cached --dry-run --force --force-with-lease --ignore-unmatch
            --intent-to-add --mirror --no-pager --no-tags --prune --quiet --rebase --recurse-submodules
            --recursive --set-upstream --single-branch --staged --tags --update --verbose --worktree""",
            "-bcemosCFGS --author --git-dir --grep --source --work-tree",
        ),
        path_subcommands=parse_word_set("add rm mv restore"),
        remote_subcommands=parse_word_set("clone fetch ls-remote pull push remote submodule"),
    ),
    "gh": _make_subcommand_program(
        f"""{_COMMON_SUBCOMMANDS} api auth checkout clone close comment gist issue merge pr release repo
        review secret workflow""",
        "-R -t -b -f -F -H --repo",
        2,
    ),
    "aws": _make_subcommand_program(
        """
        acm apigateway athena autoscaling backup bedrock cloudformation cloudfront cloudtrail
        cloudwatch cognito-idp configure dynamodb ec2 ecr ecs efs eks elasticache elbv2 events glue
        iam kinesis kms lambda logs organizations rds redshift route53 s3 s3api sagemaker
        secretsmanager ses sns sqs ssm sso stepfunctions sts""",
        "--profile --region --output --query --endpoint-url --exclude --include",
        2,
    ),
    "gcloud": _make_subcommand_program(
        f"""
        {_COMMON_SUBCOMMANDS} auth buckets clusters compute config container databases disks functions iam
        instances objects projects secrets service-accounts services sql storage""",
        "--project --account --region --zone",
        3,
    ),
    "az": _make_subcommand_program(
        f"{_COMMON_SUBCOMMANDS} account aks blob container group keyvault role secret sql storage vm webapp",
        "-n -g -p -u",
        3,
    ),
    "gsutil": _make_subcommand_program("acl cat cp du iam ls mb mv rb rm rsync stat", "-h -o -u"),
    "helm": _make_subcommand_program(
        f"{_COMMON_SUBCOMMANDS} repo rollback template", "-n -f --namespace --set"
    ),
    "systemctl": _make_subcommand_program(
        "daemon-reload disable enable mask reload restart start status stop"
    ),
    **dict.fromkeys(parse_word_set("kubectl oc"), _KUBERNETES),
    **dict.fromkeys(parse_word_set("docker podman docker-compose"), _CONTAINER_TOOL),
    **dict.fromkeys(parse_word_set("terraform tofu terragrunt"), _TERRAFORM),
    **dict.fromkeys(
        parse_word_set("npm pnpm yarn bun pip pip3 uv poetry cargo go apt apt-get dnf brew gem"),
        _PACKAGE_MANAGER,
    ),
}
