package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// WriteFile replaces the file at path, so that a reader sees the old content or the new
// and never a mixture. The data is on disk before the name is.
// The directory must be one that only root can write.
func WriteFile(path string, data []byte, mode fs.FileMode) error {
	return replace(path, data, mode, (*os.File).Sync)
}

func replace(path string, data []byte, mode fs.FileMode, sync func(*os.File) error) (err error) {
	tmp, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*")
	if err != nil {
		return fmt.Errorf("write %q: %w", path, err)
	}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("write %q: %w", path, err), os.Remove(tmp.Name()))
		}
	}()
	_, err = tmp.Write(data)
	if err = errors.Join(err, tmp.Chmod(mode), sync(tmp), tmp.Close()); err != nil {
		return err
	}
	return os.Rename(tmp.Name(), path)
}

// WriteJSON replaces the file at path with value, readable by its owner only.
func WriteJSON[T any](path string, value T) error { return writeJSON(path, value, (*os.File).Sync) }

// WriteJSONForBoot is [WriteJSON] for what means nothing after a reboot. It does not
// wait for the disk, so a power cut may leave the file empty.
func WriteJSONForBoot[T any](path string, value T) error {
	return writeJSON(path, value, func(*os.File) error { return nil })
}

func writeJSON[T any](path string, value T, sync func(*os.File) error) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return fmt.Errorf("encode %q: %w", path, err)
	}
	return replace(path, append(data, '\n'), 0o600, sync)
}

// ReadJSON reads what [WriteJSON] wrote.
func ReadJSON[T any](path string) (T, error) {
	var value T
	data, err := os.ReadFile(path)
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(data, &value); err != nil {
		return value, fmt.Errorf("decode %q: %w", path, err)
	}
	return value, nil
}
