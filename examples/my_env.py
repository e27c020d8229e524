"""An environment gives tasks and tools. The loop, the rewards and the oracle come with `ToolEnv`.

python evaluate.py env=examples/my_env.py:Weekdays policy=oracle
"""

from datetime import date, timedelta

from reflectgym import Call, Need, Task
from reflectgym.envs import ToolEnv
from reflectgym.errors import check_choice
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool

YEAR_OF_SPLIT = {"train": 2021, "validation": 2022, "test": 2023}


def weekday(day: date) -> str:
    """Name the day of the week on which a date falls."""
    return day.strftime("%A")


class Weekdays(ToolEnv):
    def shared_tools(self) -> list[Tool]:
        return [tool_from_function(weekday)]

    def load_tasks(self, split: str) -> list[Task]:
        check_choice("split", split, YEAR_OF_SPLIT)
        days = [date(YEAR_OF_SPLIT[split], 1, 1) + timedelta(days=number) for number in range(365)]
        return [
            Task(
                id=str(day),
                question=f"What day of the week was {day}?",
                answers=(weekday(day),),
                needs=(Need(Call("weekday", {"day": str(day)})),),
            )
            for day in days
        ]
