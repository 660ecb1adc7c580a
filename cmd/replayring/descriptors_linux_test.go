package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// limitDescriptors lowers the limit of a running server, and returns a function that restores it.
func (p *process) limitDescriptors(limit uint64) (restore func()) {
	var old unix.Rlimit
	set := func(to *unix.Rlimit, was *unix.Rlimit) {
		if err := unix.Prlimit(p.cmd.Process.Pid, unix.RLIMIT_NOFILE, to, was); err != nil {
			p.t.Fatal(err)
		}
	}
	set(nil, &old)
	set(&unix.Rlimit{Cur: limit, Max: old.Max}, nil)
	return func() { set(&old, nil) }
}

func TestWithNoDescriptorLeftOnlyTheRequestsThatNeedOneFail(t *testing.T) {
	p := start(t, "--data-dir", t.TempDir())
	p.want(201, "PUT /v1/tables/t", `{"capacity": 8, "fields": {"x": {"dtype": "int8"}}}`)
	restore := p.limitDescriptors(3)
	p.want(507, "POST /v1/snapshot", "", "too many open files")
	p.want(507, "POST /v1/local", "")
	p.want(200, "POST /v1/tables/t/append", `{"x": 1}`)
	p.want(200, "GET /metrics", "")
	answered := make(chan int)
	go func() {
		status, _, _ := client{t, p.url, &http.Client{Transport: &http.Transport{}}}.try("GET /v1/tables", "")
		answered <- status
	}()
	waitFor(t, "the warning", func() bool { return strings.Contains(p.log.String(), "cannot accept connections") })
	restore()
	if status := <-answered; status != 200 {
		t.Errorf("the client that came meanwhile got %d", status)
	}
	p.want(200, "POST /v1/snapshot", "")
	p.want(200, "POST /v1/local", "")
}

func TestWaitingRequestsLeaveDescriptorsForThoseThatReleaseThem(t *testing.T) {
	const limit, trainers = 128, 200
	p := start(t)
	p.want(201, "PUT /v1/tables/t", `{"capacity": 8, "fields": {"x": {"dtype": "int8"}}}`)
	defer p.limitDescriptors(limit)()
	statuses := make(chan int, trainers)
	for range trainers {
		conn, err := net.Dial("tcp", strings.TrimPrefix(p.url, "http://"))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		fmt.Fprint(conn, "POST /v1/tables/t/sample?n=1&timeout=1m HTTP/1.1\r\nHost: localhost\r\n\r\n")
		go func() {
			status := 0
			if response, err := http.ReadResponse(bufio.NewReader(conn), nil); err == nil {
				status = response.StatusCode
				_, _ = io.Copy(io.Discard, response.Body)
				response.Body.Close()
			}
			statuses <- status
		}()
	}
	expect := func(count, want int) {
		for range count {
			if status := <-statuses; status != want {
				t.Fatalf("a trainer got %d, want %d", status, want)
			}
		}
	}
	expect(trainers-limit/2, 429)
	client{t, p.url, &http.Client{Transport: &http.Transport{}}}.want(200, "POST /v1/tables/t/append", `{"x": 1}`)
	expect(limit/2, 200)
}
