package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/testing/texttest"
)

func parse(flags ...string) (*serveCommand, error) {
	var cli commands
	_, err := newParser(&cli).Parse(append([]string{"serve"}, flags...))
	return &cli.Serve, err
}

func TestServeNeedsNoFlags(t *testing.T) {
	unsetenv(t, "REPLAYRING_DEVICE")
	c, err := parse()
	if err != nil || !slices.Equal(c.Listen, []string{"127.0.0.1:7420"}) || c.Device != "cpu" || c.GPUWait != "block" || c.Fsync != "interval" {
		t.Fatalf("got %+v, %v", c, err)
	}
	if limits := c.engineLimits(); limits.ReplyBytes != 256<<20 || limits.WorkingBytes != 1<<30 {
		t.Errorf("got the limits %+v", limits)
	}
}

func TestFlagsOverrideVariables(t *testing.T) {
	t.Setenv("REPLAYRING_LISTEN", "127.0.0.1:1,unix:a.sock")
	t.Setenv("REPLAYRING_MAX_BODY", "1MiB")
	t.Setenv("REPLAYRING_MAX_JSON_DEPTH", "9")
	t.Setenv("REPLAYRING_TOKEN", "sesame\n")
	t.Setenv("REPLAYRING_DATA_DIR", "from-the-variable")
	c, err := parse("--data-dir=from-the-flag")
	if err != nil || len(c.Listen) != 2 || c.MaxBody != 1<<20 || c.Max.JSONDepth != 9 || c.Token != "sesame" || c.DataDir != "from-the-flag" {
		t.Errorf("got %+v, %v", c, err)
	}
	if c, err = parse("--listen=[::1]:2"); err != nil || !slices.Equal(c.Listen, []string{"[::1]:2"}) {
		t.Errorf("got %v, %v; want only the flag's address", c.Listen, err)
	}
}

func TestSizesAreReadAsPeopleWriteThem(t *testing.T) {
	for text, want := range map[string]byteSize{"4096": 4096, "512MiB": 512 << 20, "512Mi": 512 << 20, "1.5 GiB": 3 << 29, "2gb": 2e9} {
		if c, err := parse("--memory-limit", text); err != nil || c.MemoryLimit != want {
			t.Errorf("%s: got %d, %v; want %d", text, c.MemoryLimit, err, want)
		}
	}
}

func TestBadFlagsAreRefusedByName(t *testing.T) {
	for _, flag := range []string{
		"--memory-limit=0", "--memory-limit=-1GiB", "--memory-limit=1,5GiB", "--memory-limit=80%", "--max-body=9EiB",
		"--max-nodes=0", "--log-factor=0", "--max-run-time=5", "--transfer-timeout=0s", "--max-in-flight=512MiB",
		"--max-total-working-memory=1MiB", "--idle-timeout=0s", "--allow-host=a.example:7420", "--allow-host=*.example",
		"--fsync=never", "--fsync=always", "--token= ", "--listen=", "--tls-cert=alone.pem", "--log-level=loud",
	} {
		_, err := parse(flag)
		name, _, _ := strings.Cut(flag, "=")
		texttest.WantWords(t, err, name)
	}
}

func TestAnEmptyFlagOrVariableIsRefusedByName(t *testing.T) {
	for _, c := range [][2]string{
		{"serve", "token"}, {"serve", "data-dir"}, {"serve", "tls-cert"}, {"serve", "tls-key"}, {"serve", "config"}, {"serve", "listen"},
		{"serve", "allow-host"}, {"serve", "device"}, {"tables", "token"}, {"tables", "ca-file"}, {"tables", "url"},
	} {
		command, flag, variable := c[0], "--"+c[1], "REPLAYRING_"+strings.ToUpper(strings.ReplaceAll(c[1], "-", "_"))
		for _, blank := range []string{"", " \n"} {
			t.Run(command+flag, func(t *testing.T) {
				_, err := newParser(&commands{}).Parse([]string{command, flag, blank})
				texttest.WantWords(t, err, flag+" is empty")
				t.Setenv(variable, blank)
				_, err = newParser(&commands{}).Parse([]string{command})
				texttest.WantWords(t, err, variable, "is empty")
			})
		}
	}
	t.Setenv("REPLAYRING_TOKEN", "")
	if c, err := parse("--token=sesame"); err != nil || c.Token != "sesame" {
		t.Errorf("a flag did not override an empty variable: %v", err)
	}
}
