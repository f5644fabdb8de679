"""The real Codex CLI and Claude Code, each through a tool call, with published chat templates.

FOVEAL_CODEX and FOVEAL_CLAUDE_CODE name the programs. They run with an empty environment and home,
in a network namespace that has only loopback, which takes root.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support import checkpoints
from support.agent import last_prompt
from support.scripted import save_reciter
from support.servers import running_server

pytestmark = pytest.mark.slow

PUBLISHED = Path(os.environ.get("FOVEAL_PUBLISHED_FILES", "nowhere"))
ALONE = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"
# A reciter goes by the prompt's last token, so the template ends in one of these two blanks.
CALL, SAY = "\x1c", "\x1d"
CUE = f"{{{{ '{SAY}' if messages | selectattr('role', 'eq', 'tool') | list else '{CALL}' }}}}"
THOUGHT, ANSWER, NOTE = "I will read it.", "I have read the note.", "The barley is in shed 9."
CODEX_MODEL = "gpt-6.3-astra"  # The default of Codex 0.177, which has other tools for it.
CALLS = {
    "codex": ("exec_command", "cmd", "cat note.txt"),
    "codex, with its own model's tools": (
        *("exec", "input"),
        'text(await tools.exec_command({cmd: "cat note.txt"}))',
    ),
    "claude": ("Bash", "command", "cat note.txt"),
}


def as_qwen(name, key, value):
    call = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
    return f"{THOUGHT}\n</think>\n\n<tool_call>\n{call}\n</tool_call>", f"</think>{ANSWER}"


def as_harmony(name, key, value):
    thought = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
    call = f"<|channel|>commentary to=functions.{name} json<|message|>{json.dumps({key: value})}"
    return thought + call, f"<|channel|>final<|message|>{ANSWER}"


def command(agent, url):
    """These are the settings that docs/protocols.md gives."""
    if agent == "claude":
        settings = [f"ANTHROPIC_BASE_URL={url}", "ANTHROPIC_API_KEY=none", "ANTHROPIC_MODEL=local"]
        return [
            *settings,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS=131072",
            program("FOVEAL_CLAUDE_CODE"),
            "-p",
        ]
    provider = f'model_providers.foveal={{name="Foveal",base_url="{url}/v1"}}'
    flags = ["-c", "model_provider=foveal", "-c", provider, *["-m", "local"] * (agent == "codex")]
    flags += ["-c", "model_context_window=131072"]
    return [program("FOVEAL_CODEX"), "exec", "--skip-git-repo-check", *flags]


def program(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} names no program")


@pytest.mark.parametrize("agent", CALLS)
@pytest.mark.parametrize(
    ("model", "parser", "written"),
    [("Qwen3.5-27B", "qwen3", as_qwen), ("gpt-oss-20b", "openai_gptoss", as_harmony)],
)
def test_an_agent_reads_a_file(tmp_path, agent, model, parser, written):
    command(agent, "")
    if not (published := PUBLISHED / model / "chat_template.jinja").is_file():
        pytest.skip("FOVEAL_PUBLISHED_FILES does not have this template")
    folder, home = tmp_path / "model", tmp_path / "home"
    folder.mkdir(), home.mkdir()
    (home / "note.txt").write_text(NOTE)
    call, answer = written(*CALLS[agent])
    save_reciter(folder, [[CALL, call], [SAY, answer]])
    checkpoints.copy_with(folder, folder, config={"max_position_embeddings": 1 << 17})
    (template := tmp_path / "template.jinja").write_text(published.read_text() + CUE)
    flags = [
        *("--chat-template", template, "--reasoning-parser", parser),
        *("--served-model-name", "local", CODEX_MODEL),
        *("--override-generation-config", '{"temperature": 0}'),
        *("--enable-log-requests", "--max-log-len", 1 << 20),
    ]
    with running_server(folder, *flags, prefix=ALONE) as server:
        inside = ["nsenter", "--target", str(server.process.pid), "--net"]
        empty = ["env", "-i", f"HOME={home}", "PATH=/usr/bin:/bin"]
        done = subprocess.run(
            [*inside, *empty, *command(agent, server.url), "What does note.txt say?"],
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr
        assert NOTE in last_prompt(server) and "What does note.txt say?" in last_prompt(server)
        assert '" 400' not in server.log and "unknown field" not in server.log
