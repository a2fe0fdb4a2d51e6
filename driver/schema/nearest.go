package schema

import (
	"slices"
	"strings"

	"github.com/agext/levenshtein"
)

// Nearest returns the candidate that word is most likely a misspelling of, if any. People
// follow a suggestion, and the least distant of unrelated keys may be one that weakens a node.
func Nearest(word string, candidates []string) (string, bool) {
	word = strings.ToLower(word)
	near := slices.DeleteFunc(slices.Clone(candidates), func(candidate string) bool { return !resembles(word, candidate) })
	if len(near) == 0 {
		return "", false
	}
	return slices.MinFunc(near, func(a, b string) int { return distance(word, a) - distance(word, b) }), true
}

// resembles allows for a few slips, and for an ending that was added or left off. Another
// beginning makes another word, as "secure" is beside "insecure".
func resembles(word, key string) bool {
	const stem, maxSlips = 3, 3
	slips := distance(word, key)
	switch {
	case slips <= 1:
		return true
	case min(len(word), len(key)) < stem || word[0] != key[0]:
		return false
	}
	return slips <= min(maxSlips, len(key)/2) || strings.HasPrefix(word, key) || strings.HasPrefix(key, word)
}

func distance(a, b string) int { return levenshtein.Distance(a, b, nil) }
