package some

import "testing"

func TestSkips(t *testing.T) { t.Skip() }

func TestSkipsInPart(t *testing.T) {
	t.Run("the start", func(*testing.T) {})
	t.Run("the rest", func(t *testing.T) { t.Skip() })
}
