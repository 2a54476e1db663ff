"""An Inspect task: name the opposite of a word."""

from inspect_ai import Task, task
from inspect_ai.dataset import json_dataset
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, prompt_template

PROMPTS = {
    "question": "What is the opposite of {prompt}?",
    "terse": "Opposite of {prompt}, in one word:",
}


@task
def opposites(prompt: str = "question") -> Task:
    return Task(
        dataset=json_dataset("opposites.jsonl"),
        solver=[prompt_template(PROMPTS[prompt]), generate()],
        scorer=includes(),
        config=GenerateConfig(max_tokens=12, temperature=0.7),
    )
