package accept

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestDividedSlotsKeepAShareForEachParty(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		takeAll := func(s Slots) (n int) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			for s.take(ctx) != nil {
				n++
			}
			return n
		}
		for parties, want := range map[int][]int{0: nil, 1: {12}, 3: {12, 4, 4}} {
			var got []int
			for _, s := range Divide(12, parties) {
				got = append(got, takeAll(s))
			}
			if !slices.Equal(got, want) {
				t.Errorf("%d parties took %v slots, want %v", parties, got, want)
			}
		}
	})
}
