"""Inference of whether letter case distinguishes a column's values, or is inconsistent capitalization."""

from collections import Counter

import numpy as np

from tensortree.data.tables.layout import normalize_text

type CaseVariants = list[list[tuple[str, int]]]  # for each value, its case variants and their row counts

_COMMON_LABELS = {"y", "n", "yes", "no", "m", "f", "t", "male", "female", "true", "false", "ok", "u", ""}
_MIN_ROWS = 3
_Z_SCORE_THRESHOLD = 4.5


def group_case_variants(counts: Counter[str]) -> CaseVariants:
    """Return the groups of texts that differ only in case, each with the most frequent text first."""
    groups: dict[str, list[tuple[str, int]]] = {}
    for text, count in counts.most_common():
        groups.setdefault(normalize_text(text), []).append((text, count))
    return [group for group in groups.values() if len(group) > 1]


def has_common_labels(counts: Counter[str]) -> bool:
    """Return whether all texts are answers such as Y and N, whose case has no meaning."""
    return set(map(normalize_text, counts)) <= _COMMON_LABELS


def has_case_sensitive_codes(counts: Counter[str], groups: CaseVariants) -> bool:
    """Return whether only codes vary in case, such as a and A or AaBb and aaBB, and not words."""
    if has_common_labels(counts) or any(map(_is_word, groups)):
        return False
    return any(group[1][1] >= min(_MIN_ROWS, group[0][1]) for group in groups)


def is_case_predictive(
    groups: CaseVariants, texts: list[str], text_indices: np.ndarray, y: np.ndarray
) -> bool:
    """Return whether the targets `y` differ between the case variants of some value."""
    index_by_text = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    variant_indices = np.array([index_by_text[text] for text in texts])[text_indices]
    frequent_groups = sorted(groups, key=lambda group: -group[1][1])[:20]
    for (first_text, _), *others in frequent_groups:
        first_targets = y[variant_indices == index_by_text[first_text]]
        for text, _ in others[:3]:
            if (
                _compute_z_score(first_targets, y[variant_indices == index_by_text[text]])
                > _Z_SCORE_THRESHOLD
            ):
                return True
    return False


def _is_word(group: list[tuple[str, int]]) -> bool:
    """Return whether the case variants are those of a word or an acronym, such as Oslo, iPhone or NY."""
    texts = [text for text, _ in group]
    letters = list(filter(str.isalpha, texts[0].casefold()))
    if len(letters) <= 2:
        is_acronym = all(text.islower() or text.isupper() for text in texts)
        return len(letters) == 2 and (is_acronym or texts[0].casefold() in _COMMON_LABELS)
    is_regular = all(text in (text.lower(), text.upper(), text.title(), text.capitalize()) for text in texts)
    return is_regular or len(set(letters)) > max(3, len(letters) / 2)


def _compute_z_score(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest two-sample z-score of the targets, or of the indicators of their frequent values."""
    pooled = np.concatenate([first, second])
    values, counts = np.unique(pooled, return_counts=True)
    statistics = np.column_stack([pooled, pooled[:, None] == values[np.argsort(-counts)[:10]]])
    differences = statistics[: len(first)].mean(0) - statistics[len(first) :].mean(0)
    standard_errors = statistics.std(0) * np.sqrt(1 / len(first) + 1 / len(second))
    is_testable = np.array([True, *(np.sort(counts)[::-1][:10] >= 10)]) & (standard_errors > 1e-12)
    if min(len(first), len(second)) < 2 * _MIN_ROWS or not is_testable.any():
        return 0.0
    return float(abs(differences[is_testable] / standard_errors[is_testable]).max())
