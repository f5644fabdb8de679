"""Whether a model whose template has no tools calls one, and then uses its result."""

import json
from typing import Any, NamedTuple

from benchmarks.common.flags import new_parser
from benchmarks.common.workloads import LARGER_LM
from foveal import LLM, SamplingParams
from foveal.parsers.calls import HermesFormat
from foveal.parsers.reader import Piece
from foveal.parsers.splitter import Splitter

parser = new_parser(__doc__)
parser.add_argument("--model", default=LARGER_LM)


class Case(NamedTuple):
    tool: str
    description: str
    parameter: str
    argument: str
    question: str
    result: str
    fact: str  # Only the result has it, and a right answer repeats it.

    def as_tool(self) -> dict[str, Any]:
        properties = {self.parameter: {"type": "string"}}
        schema = {"type": "object", "properties": properties, "required": [self.parameter]}
        function = {"name": self.tool, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}


# The wording in prompts/tools.py was chosen on other cases than these.
TABLE = """
tide_times | Gives a port's next high tide | port | Dover | When is high tide in Dover? | {"high_tide": "14:37"} | 14:37
find_owner | Finds who owns a service | service | billing | Who owns the billing service? | Team Kestrel owns it. | Kestrel
shelf_of | Finds a book's shelf | title | Middlemarch | Where in the library is Middlemarch? | {"floor": 2, "shelf": "K19"} | K19
run_shell | Runs a shell command | command | uname -r | Which kernel does this machine run? | 6.8.0-41-generic | 6.8.0-41
count_rows | Counts a table's rows | table | orders | How many rows does the orders table have? | 731 | 731
train_platform | Gives a train's platform | train | IC 512 | Which platform does IC 512 leave from? | {"platform": "9b", "on_time": true} | 9b
read_setting | Reads a setting | name | timeout | What is the timeout set to? | timeout = 45 seconds | 45
allergens | Lists a dish's allergens | dish | pesto | Does the pesto have any allergens? | ["cashews", "milk"] | cashews
battery_level | Reads a device's battery | device | mower | How charged is the mower? | {"percent": 62, "charging": false} | 62
open_hours | Gives a shop's hours | shop | bakery | When does the bakery close today? | Open from 7:00 to 16:45. | 16:45
build_status | Gives a branch's build status | branch | main | Did the build on main pass? | failed: test_login timed out | test_login
soil_moisture | Reads a field's moisture | field | north | Is the north field dry? | {"moisture_percent": 18, "advice": "irrigate"} | 18
find_room | Finds a meeting's room | meeting | budget review | Where is the budget review? | {"room": "Larch", "building": "C"} | Larch
whois | Looks up a domain's expiry | domain | example.org | When does example.org expire? | Expires on 30 August 2031 | 2031
part_price | Gives a part's price | part | M8 bolt | What does an M8 bolt cost? | {"price": 0.37, "currency": "EUR"} | 0.37
last_commit | Gives a repository's last commit | repository | atlas | What was the last commit in atlas? | a41f9c2 Fix the map's legend | legend
pollen | Gives today's pollen | town | Ghent | What pollen is about in Ghent today? | {"main": "birch", "level": "high"} | birch
locker_code | Gives a locker's code | locker | 12 | What is the code of locker 12? | 5093 | 5093
find_file | Finds a file by name | name | budget.xlsx | Where is budget.xlsx saved? | /shared/finance/budget.xlsx | finance
bin_day | Gives a street's collection day | street | Mill Lane | When are the bins collected on Mill Lane? | Error: no such street. Did you mean Mill Road? | Mill Road
"""  # noqa: E501
CASES = [Case(*line.split(" | ")) for line in TABLE.strip().splitlines()]


def answer(llm: LLM, case: Case, *later: dict[str, Any]) -> Piece:
    messages = [{"role": "user", "content": case.question}, *later]
    params = SamplingParams(temperature=0, max_tokens=80)
    [output] = llm.chat(messages, params, tools=[case.as_tool()], use_tqdm=False)
    splitter = Splitter("closed", HermesFormat(llm.get_tokenizer()))
    return splitter.feed(output.outputs[0].text, is_last=True)


def calls(llm: LLM, case: Case) -> bool:
    return [call.name for call in answer(llm, case).calls] == [case.tool]


def uses_result(llm: LLM, case: Case) -> tuple[bool, str]:
    """The answer must have the fact, in words of its own: no further call, and no markup."""
    function = {"name": case.tool, "arguments": json.dumps({case.parameter: case.argument})}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    piece = answer(llm, case, call, {"role": "tool", "tool_call_id": "1", "content": case.result})
    is_plain = not piece.calls and not any(mark in piece.content for mark in "<{")
    return is_plain and case.fact in piece.content, piece.content


def main(model: str) -> None:
    llm = LLM(model, max_model_len=1024)
    used = [uses_result(llm, case) for case in CASES]
    for case, (is_used, text) in zip(CASES, used, strict=True):
        print(f"{'used' if is_used else 'MISSED'} {case.tool}: {text!r}")
    print(f"Calls the tool: {sum(calls(llm, case) for case in CASES)} of {len(CASES)}")
    print(f"Uses its result: {sum(is_used for is_used, _ in used)} of {len(CASES)}")
