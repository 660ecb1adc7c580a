package client

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/replayring/replayring/tensor"
)

const (
	overloaded = "HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\n\r\n" + `{"code": "not_ready", "detail": "busy"}`
	noTensors  = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n\x02\x00\x00\x00\x00\x00\x00\x00{}"
)

// scripted returns a client whose server is a function, so that a test can run on a fake clock.
func scripted(t *testing.T, retry time.Duration, serve func(net.Conn)) *Client {
	c, err := New("unix:scripted", Options{Retry: retry})
	if err != nil {
		t.Fatal(err)
	}
	c.transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
		ours, theirs := net.Pipe()
		go func() {
			defer theirs.Close()
			if r, err := http.ReadRequest(bufio.NewReader(theirs)); err == nil {
				_, _ = io.Copy(io.Discard, r.Body)
				serve(theirs)
			}
		}()
		return ours, nil
	}
	return c
}

func TestASilentServerIsGivenUpAfterTheCallsOwnWait(t *testing.T) {
	for _, lastWords := range []string{"H", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"} {
		synctest.Test(t, func(t *testing.T) {
			c := scripted(t, -1, func(connection net.Conn) {
				time.Sleep(time.Minute)
				fmt.Fprint(connection, lastWords)
				_, _ = io.Copy(io.Discard, connection)
			})
			began := time.Now()
			_, err := c.Sample(t.Context(), "t", 1, Param("timeout", time.Minute))
			if took := time.Since(began).Round(time.Second); !errors.Is(err, Unavailable) || took != 90*time.Second {
				t.Errorf("after %q: got %v in %s, want unavailable in 1m30s", lastWords, err, took)
			}
		})
	}
}

func TestOverloadIsRetriedForAsLongAsTheCallMayWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calm time.Time
		ctx, c := t.Context(), scripted(t, 10*time.Second, func(connection net.Conn) {
			if time.Now().Before(calm) {
				fmt.Fprint(connection, overloaded)
			} else {
				fmt.Fprint(connection, noTensors)
			}
		})
		scan := func() (Batch, error) { return c.Scan(ctx, "t") }
		sample := func(wait time.Duration) func() (Batch, error) {
			return func() (Batch, error) { return c.Sample(ctx, "t", 1, Param("timeout", wait)) }
		}
		for i, test := range []struct {
			call     func() (Batch, error)
			overload time.Duration
			want     error
		}{
			{scan, 5 * time.Second, nil},
			{scan, time.Minute, NotReady},
			{sample(0), time.Millisecond, NotReady},
			{sample(2 * time.Minute), time.Minute, nil},
			{sample(time.Second), 5 * time.Second, NotReady},
		} {
			calm = time.Now().Add(test.overload)
			if _, err := test.call(); !errors.Is(err, test.want) {
				t.Errorf("case %d: got %v, want %v", i, err, test.want)
			}
		}
	})
}

// slowConn moves a kilobyte each tenth of a second.
type slowConn struct{ net.Conn }

func (c slowConn) Read(p []byte) (int, error) {
	time.Sleep(100 * time.Millisecond)
	return c.Conn.Read(p[:min(len(p), 1<<10)])
}

func TestASlowTransferIsNotSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := scripted(t, -1, nil)
		c.transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
			ours, theirs := net.Pipe()
			go func() {
				defer theirs.Close()
				if r, err := http.ReadRequest(bufio.NewReader(slowConn{theirs})); err == nil {
					body, _ := io.ReadAll(r.Body)
					fmt.Fprintf(theirs, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
				}
			}()
			return slowConn{ours}, nil
		}
		began := time.Now()
		echo, err := c.Append(t.Context(), "t", []tensor.Tensor{Tensor("x", make([]uint8, 1<<20), 1<<20)})
		if took := time.Since(began); err != nil || len(echo.Tensors) != 1 || took < 6*silence {
			t.Errorf("got %v in %s, want the tensor back after minutes", err, took)
		}
	})
}
