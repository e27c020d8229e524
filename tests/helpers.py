"""Small fixtures of our own, and short ways to write actions."""

import json
import os

from reflectgym import Call, Reflection, batched, write_action

PAGES = {
    "Glass Harbour": [
        "Glass Harbour is a 1987 film directed by Inés Oyarzún.",
        " It was shot on Tern Island.",
    ],
    "Inés Oyarzún": ["Inés Oyarzún is a director who was born in Łódź in 1954.", " She also paints."],
    "Tern Island": ["Tern Island is a rock in the Grey Sound.", " Its lighthouse was lit in 1871."],
    "Grey Sound": ["The Grey Sound is a strait that is 14 kilometres wide."],
    "Moss Quartet": ["The Moss Quartet is a band from Kettle Bay.", " Its drummer is 林 Mei."],
    "Kettle Bay": ["Kettle Bay is a town known for smoked eels."],
    "Ember (novel)": ["Ember is a novel by Tobias Quill."],
    "Tobias Quill": ["Tobias Quill is a writer who was born in 1961."],
    "Salt Line": ["The Salt Line is a railway from Kettle Bay to Upper Fenn."],
    "Upper Fenn": ["Upper Fenn is a village with a copper mine."],
}
QUESTIONS = [
    ("Where was the director of Glass Harbour born?", "Łódź", "Glass Harbour", "Inés Oyarzún"),
    ("How wide is the strait around Tern Island?", "14 kilometres", "Tern Island", "Grey Sound"),
    ("What is the home town of the Moss Quartet known for?", "smoked eels", "Moss Quartet", "Kettle Bay"),
    ("When was the author of Ember born?", "1961", "Ember (novel)", "Tobias Quill"),
    ("What is mined at the end of the Salt Line?", "copper", "Salt Line", "Upper Fenn"),
    ("Is Inés Oyarzún older than Tobias Quill?", "yes", "Inés Oyarzún", "Tobias Quill"),
    ("When was the lighthouse lit where Glass Harbour was shot?", "1871", "Glass Harbour", "Tern Island"),
    ("Are Kettle Bay and Upper Fenn both towns?", "no", "Kettle Bay", "Upper Fenn"),
]


def hotpot_rows():
    titles = list(PAGES)
    return [
        {
            "_id": f"q{index}",
            "question": question,
            "answer": answer,
            "level": ("easy", "hard")[index % 2],
            "type": "comparison" if answer in ("yes", "no") else "bridge",
            "supporting_facts": [[title, 0] for title in gold],
            "context": [[title, PAGES[title]] for title in dict.fromkeys([titles[index + 2], *gold])],
        }
        for index, (question, answer, *gold) in enumerate(QUESTIONS)
    ]


def write_hotpot(folder):
    """Dev is q0 to q2, and train the rest."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = hotpot_rows()
    (folder / "hotpot_dev_distractor_v1.json").write_text(json.dumps(rows[:3]))
    (folder / "hotpot_train_v1.1.json").write_text(json.dumps(rows[3:]))
    return folder


def call(name, verdict=None, move="continue", /, **arguments):
    reflection = Reflection(verdict, move, "So it is.") if verdict else None
    return write_action(reflection=reflection, thought="I will look.", calls=[Call(name, arguments)])


def answer(text, verdict=None, move="finish"):
    reflection = Reflection(verdict, move, "So it is.") if verdict else None
    return write_action(reflection=reflection, thought="I am done.", answer=text)


def review(verdict):
    return write_action(reflection=Reflection(verdict, text="So it is."))


def play(env, actions, task=None):
    session = env.begin(task or env.tasks[0])
    for action in actions:
        if not session.episode.stop:
            session.step(action)
    return session.episode


def parts(episode):
    """Each module's weighted part of the return."""
    names = {name for step in episode.steps for name in step.rewards}
    return {name: round(sum(step.rewards.get(name, 0) for step in episode.steps), 9) for name in names}


def length_reward(episode):
    return sum(len(step.action.text) for step in episode.steps) % 97 / 97


def uneven_reward(episode):
    """For about half of the tasks it is the same whatever the policy does."""
    if os.path.exists(os.environ.get("DIE_ONCE_THERE_IS", "")):
        os._exit(1)
    return length_reward(episode) if len(episode.task.question) % 2 else 0.5


@batched
def by_place(episodes):
    return [index % 3 / 30 for index in range(len(episodes))]


def spelling_reward(episode):
    """It differs between nearly any two texts, so every group has an advantage."""
    return sum(map(ord, "".join(step.action.text for step in episode.steps))) % 17 / 17
