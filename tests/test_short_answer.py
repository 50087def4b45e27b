import pytest

from upturn.answers.short_answer import has_short_answer
from upturn.lab.questions.reading import read_questions

LEFT_ALONE = [
    "Hello!",
    "List 3 fruits as a numbered list",
    "Write a story about 2 dragons and 3 knights. What do they find?",
    "Can you explain why 0.1 + 0.2 is not 0.3 in Python?",
    "What happened in 1945?",
    "What is the difference between a list and a tuple?",
    "I have 3 days in Rome and 200 euros. What should I see?",
    "Translate into French: I have 2 cats and 3 dogs. How many is that?",
    "Fix this:\n```python\nx = 1 +\n```\nWhat is wrong?",
    "How do I convert 3 PDF files to 1?",
    "Summarize: sales rose 4% in 2023 and 6% in 2024, which is more than expected.",
    "Give me 5 ideas for a party with 12 children.",
    "Thanks, that makes 2 of 3 tasks done.",
    "What are the main differences between Python 2 and Python 3?",
    "Tell me a joke about the number 7.",
    "What do you think of my plan to run 5 km 3 times a week?",
]
JUDGED = [
    "What is 17 × 23?",
    "A pen costs $3. How much do 17 pens cost?",
    "A pen costs $3. How much do 17 pens cost? Explain your reasoning.",
    "Solve $x^2 = 9$ for positive $x$.",
    "Which is a planet?\nA. Sun\nB. Mars\nC. Moon",
    "¿Cuánto es 12 + 30?",
    "Name the capital of Peru, in \\boxed{}.",
]


@pytest.mark.parametrize("message", LEFT_ALONE + JUDGED)
def test_a_request_for_a_value_is_told_from_chat(message):
    assert has_short_answer(message) == (message in JUDGED)


def test_nearly_every_benchmark_question_has_one(shared):
    found = [
        has_short_answer(question.text)
        for file in (shared / "data/benchmarks").glob("*.jsonl")
        for question in read_questions(str(file), gold="ignored").questions
    ]
    assert len(found) > 5000 and sum(found) >= 0.95 * len(found)
