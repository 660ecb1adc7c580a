package store

import "sync"

// markerStride keeps the marker's two copies in different disk blocks.
const markerStride = 4096

// syncMarker is the file that says how much of the log is known to be on disk. A position is written to it only after
// the log has been synced that far, so it may be behind but never ahead.
//
// It has two copies. One is overwritten until it is synced, and then they swap, so power loss cannot tear both.
type syncMarker struct {
	mu    sync.Mutex
	file  file
	spare int64 // the copy to write, 0 or 1
	dirty bool  // spare has been written and not yet synced
}

// readMarker returns the later of the valid copies in f, and its index. It is an error if neither is valid.
func readMarker(f file) (latest header, which int64, err error) {
	which = -1
	var corrupt error
	for i := range int64(2) {
		h, err := readHeader(f, i*markerStride, markerMagic)
		switch {
		case isCorrupt(err):
			corrupt = err
		case err != nil:
			return h, 0, err
		case which < 0 || h.synced > latest.synced || h.segment > latest.segment:
			latest, which = h, i
		}
	}
	if which < 0 {
		return latest, 0, corrupt
	}
	return latest, which, nil
}

func createMarker(dir directory, h header) error {
	return writeAtomically(dir, markerName, func(f file) error {
		data := h.encode(markerMagic)
		return f.Write(0, data, make([]byte, markerStride-headerSize), data)
	})
}

func (m *syncMarker) write(h header) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := m.file.Write(m.spare*markerStride, h.encode(markerMagic))
	m.dirty = err == nil
	if isFull(err) {
		return nil // a copy-on-write file system needs room even to overwrite, and a stale marker is safe
	}
	return err
}

func (m *syncMarker) sync() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.dirty {
		return nil
	}
	m.dirty = false
	err := m.file.Sync()
	if isFull(err) {
		return nil // as in write. The other copy stays the good one
	}
	m.spare = 1 - m.spare
	return err
}
