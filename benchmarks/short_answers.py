"""How many of each file's questions are taken to have a short answer. No model runs.

python benchmarks/short_answers.py math500.jsonl svamp.jsonl
"""

import sys
from pathlib import Path

from upturn.report.markdown import table
from upturn.tasks.questions import read_questions
from upturn.tasks.short_answer import has_short_answer

if __name__ == "__main__":
    found = {
        Path(file).stem: [
            has_short_answer(q.text) for q in read_questions(file, gold="ignored").questions
        ]
        for file in sys.argv[1:]
    }
    found["All"] = [each for of_file in found.values() for each in of_file]
    rows = [[name, len(each), f"{sum(each) / len(each):.1%}"] for name, each in found.items()]
    print(table(["File", "Questions", "With a short answer"], rows))
