package main

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/replayring/replayring/internal/testing/texttest"
)

func TestAnotherUserGetsInOnlyWithATokenOrInsecure(t *testing.T) {
	if os.Geteuid() != 0 {
		return // only root can be another user. TestStartUpSaysWhereItCannotTellWhoIsCalling has a stand-in
	}
	asNobody := func(arguments ...string) string {
		command := exec.Command("/proc/self/exe", append([]string{"tables", "--retry=0"}, arguments...)...)
		command.Dir, command.Env = "/", append(os.Environ(), asServer+"=1", "GORACE=atexit_sleep_ms=0")
		command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		said, _ := command.CombinedOutput()
		return string(said)
	}
	for flags, want := range map[string]string{"": "the caller is uid 65534", "--insecure": "visible", "--token=sesame": "visible"} {
		// An abstract socket has no permissions, so only the server's own check can keep a user out.
		r := serveWith(t, append(strings.Fields(flags), "--listen=unix:@"+rand.Text())...)
		r.with("Authorization", "Bearer sesame").want(201, "PUT /v1/tables/visible", `{"capacity": 1, "fields": {"x": {"dtype": "bool"}}}`)
		for _, l := range r.listeners {
			texttest.WantWords(t, asNobody("--url", l.url, "--token=sesame"), want)
		}
		if err := r.stop(); err != nil {
			t.Fatal(err)
		}
	}
}

func TestStartUpSaysWhereItCannotTellWhoIsCalling(t *testing.T) {
	var log output
	s := newTestServer(t, slog.New(slog.NewTextHandler(&log, nil)), "--listen=127.0.0.1:0")
	defer s.close()
	if strings.Contains(log.String(), "cannot tell") {
		t.Fatalf("Linux can tell, and the log has %s", &log)
	}
	blind := s.listeners[0]
	check := s.callerCheck(func(address net.Addr) error {
		if address == blind.Addr() {
			return errors.New("no such call")
		}
		return nil
	}, func(net.Conn) (int, error) { return os.Geteuid() + 1, nil })
	texttest.WantWords(t, log.String(), "WARN", "cannot tell who is calling", "--token", blind.address, "no such call")
	for _, l := range s.listeners {
		client, err := net.Dial("tcp", l.address)
		if err != nil {
			t.Fatal(err)
		}
		accepted, err := l.Accept()
		if err != nil {
			t.Fatal(err)
		}
		if err := check(accepted); (err == nil) != (l == blind) {
			t.Errorf("%s: got %v, want other users let in only on %s", l.address, err, blind.address)
		}
		client.Close()
		accepted.Close()
	}
}

func TestOnlyTheServersUserCanReadTheDataDirectory(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0))
	dir := filepath.Join(t.TempDir(), "data")
	r := serveWith(t, "--data-dir", dir)
	r.waitUntilReady()
	r.want(200, "POST /v1/snapshot", "")
	seen := 0
	err := filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if seen++; err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has the mode %v", path, info.Mode())
		}
		return err
	})
	if err != nil || seen != 5 {
		t.Errorf("got %v after %d names, want the directory, its lock, marker, snapshot and log", err, seen)
	}
}
