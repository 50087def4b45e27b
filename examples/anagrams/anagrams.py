def is_anagram(answer: str, gold: str) -> bool:
    """Gold is the word that was given. Any other order of its letters is right."""
    word = answer.strip().lower()
    return word != gold and sorted(word) == sorted(gold)
