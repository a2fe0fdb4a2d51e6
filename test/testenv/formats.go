package testenv

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"testing"
)

// Fixture returns a file of the package's testdata.
func Fixture(tb testing.TB, name string) []byte {
	tb.Helper()
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		tb.Fatal(err)
	}
	return data
}

// KeepsAll fails the test unless value, encoded again, has all that the JSON it was
// read from has, under the same names. It may have more, as formats may grow.
func KeepsAll[T any](tb testing.TB, stored []byte, value T) {
	tb.Helper()
	again, err := json.Marshal(value)
	if err != nil {
		tb.Fatal(err)
	}
	for _, loss := range losses("", stored, again) {
		tb.Error(loss)
	}
}

func losses(path string, was, is json.RawMessage) (found []string) {
	var wasFields, isFields map[string]json.RawMessage
	if json.Unmarshal(was, &wasFields) == nil && json.Unmarshal(is, &isFields) == nil {
		for name, field := range wasFields {
			found = append(found, losses(path+"."+name, field, isFields[name])...)
		}
		return found
	}
	var wasItems, isItems []json.RawMessage
	if json.Unmarshal(was, &wasItems) == nil && json.Unmarshal(is, &isItems) == nil && len(wasItems) == len(isItems) {
		for i := range wasItems {
			found = append(found, losses(fmt.Sprintf("%s[%d]", path, i), wasItems[i], isItems[i])...)
		}
		return found
	}
	if !bytes.Equal(was, is) {
		return []string{fmt.Sprintf("%s was %s, and is now %q", path, was, is)}
	}
	return nil
}
