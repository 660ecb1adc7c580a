package broker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

// These clients are only made, so none of their addresses is contacted.
func TestSASLSettingsAreCheckedWithoutQuotingASecret(t *testing.T) {
	const (
		plain  = `"mechanism": "plain", "username": "u", "password": "hunter2"`
		bearer = `"mechanism": "OAUTHBEARER", `
		client = bearer + `"client_id": "c", "client_secret": "hunter2", `
		remote = `"brokers": ["localhost:1", "kafka.invalid:1"], `
	)
	for settings, want := range map[string]string{
		`"sasl": {` + plain + `}`: "",
		`"brokers": ["LOCALHOST:1", "[::1]:1"], "sasl": {` + plain + `}`:                    "",
		remote + `"sasl": {` + plain + `}`:                                                  "kafka.invalid:1 in clear text",
		remote + `"sasl": {` + bearer + `"token": "hunter2"}`:                               "sasl.insecure",
		remote + `"sasl": {` + plain + `, "insecure": true}`:                                "",
		remote + `"tls": {}, "sasl": {` + plain + `}`:                                       "",
		remote + `"sasl": {"mechanism": "SCRAM-SHA-256", "username": "u", "password": "p"}`: "",
		`"sasl": {` + plain + `, "token": "hunter2"}`:                                       "for OAUTHBEARER",
		`"sasl": {"mechanism": "OAUTHBEARER"}`:                                              "exactly one",
		`"sasl": {` + bearer + `"token": "hunter2", "token_file": "f"}`:                     "exactly one",
		`"sasl": {` + bearer + `"password": "hunter2"}`:                                     "no username or password",
		`"sasl": {` + bearer + `"token": "Bearer hunter2"}`:                                 "one word",
		`"sasl": {` + bearer + `"token_file": "absent"}`:                                    "absent",
		`"sasl": {` + bearer + `"token": "hunter2", "scope": "s"}`:                          "need token_url",
		`"sasl": {` + bearer + `"token": "t", "extensions": {"auth": "hunter2"}}`:           `extensions "auth"`,
		`"sasl": {` + bearer + `"token": "t", "extensions": {"a": "hunter2\u0001"}}`:        `extensions "a"`,
		`"sasl": {` + bearer + `"token_url": "https://id.invalid"}`:                         "client_id and client_secret",
		`"sasl": {` + client + `"token_url": "id.invalid/?key=hunter2"}`:                    "https://",
		`"sasl": {` + client + `"token_url": "http://id.invalid"}`:                          "clear text",
		`"sasl": {` + client + `"token_url": "http://id.invalid", "insecure": true}`:        "",
		`"sasl": {` + client + `"token_url": "https://id.invalid"}`:                         "",
	} {
		config := Config{Brokers: []string{"127.0.0.1:1"}}
		Check(json.Unmarshal([]byte("{"+settings+"}"), &config))
		_, err := NewClient(config)
		if text := fmt.Sprint(err); (err == nil) != (want == "") || !strings.Contains(text, want) || strings.Contains(text, "hunter2") {
			t.Errorf("%s: got %v, want %q", settings, err, want)
		}
	}
}

func TestAPasswordIsNotSentInClearToAnAdvertisedBroker(t *testing.T) {
	k := NewTopic(t, 0, kfake.NumBrokers(1), kfake.EnableSASL(), kfake.Superuser("PLAIN", "u", "p"))
	k.Fake.ControlKey(int16(kmsg.Metadata), func(request kmsg.Request) (kmsg.Response, error, bool) {
		k.Fake.KeepControl()
		response := request.ResponseKind().(*kmsg.MetadataResponse)
		response.Brokers = []kmsg.MetadataResponseBroker{{Host: "kafka.invalid", Port: 1}}
		response.Topics = []kmsg.MetadataResponseTopic{{Topic: &k.Name, Partitions: make([]kmsg.MetadataResponseTopicPartition, 1)}}
		return response, nil, true
	})
	for insecure, want := range map[bool]string{false: "kafka.invalid:1 in clear text", true: "would have dialled"} {
		config := configOf(k)
		config.SASL = &SASL{Mechanism: "PLAIN", Username: "u", Password: "p", Insecure: insecure}
		r := readerOf(t, config)
		r.client.dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if address != k.Brokers[0] {
				return nil, errors.New("would have dialled")
			}
			return new(net.Dialer).DialContext(ctx, network, address)
		}
		if _, err := r.Read(t.Context()); err == nil || IsRoutine(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("insecure %v: got %v, want %q", insecure, err, want)
		}
	}
}

// bearerBroker is a fake that answers each OAUTHBEARER login with the response that answer leaves.
func bearerBroker(t *testing.T, oauth OAuth, answer func(message string, r *kmsg.SASLAuthenticateResponse)) (connect func() error) {
	k := NewTopic(t, 0, kfake.NumBrokers(1))
	k.Fake.Control(func(request kmsg.Request) (kmsg.Response, error, bool) {
		k.Fake.KeepControl()
		response := request.ResponseKind()
		if login, ok := request.(*kmsg.SASLAuthenticateRequest); ok {
			answer(string(login.SASLAuthBytes), response.(*kmsg.SASLAuthenticateResponse))
		}
		return response, nil, request.Key() != int16(kmsg.ApiVersions)
	})
	config := configOf(k)
	config.SASL = &SASL{Mechanism: "oauthbearer", OAuth: oauth}
	p := Must(newPool(config))
	return func() error {
		c, err := p.connect(t.Context(), k.Brokers[0])
		if err == nil {
			c.Close()
		}
		return err
	}
}

func TestATokenFileIsReadAgainAndGoesWithItsExtensions(t *testing.T) {
	path, messages := filepath.Join(t.TempDir(), "token"), make(chan string, 1)
	Check(os.WriteFile(path, []byte("first\n"), 0o600))
	oauth := OAuth{TokenFile: path, Extensions: map[string]string{"logicalCluster": "lkc-1", "identityPoolId": "pool-2"}}
	connect := bearerBroker(t, oauth, func(message string, _ *kmsg.SASLAuthenticateResponse) { messages <- message })
	for _, token := range []string{"first", "second"} {
		Check(connect())
		if got, want := <-messages, "n,,\x01auth=Bearer "+token+"\x01identityPoolId=pool-2\x01logicalCluster=lkc-1\x01\x01"; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
		Check(os.WriteFile(path, []byte("\ufeffsecond\r\n"), 0o600))
	}
}

func TestARefusalThatRepeatsTheTokenIsShownWithoutIt(t *testing.T) {
	for want, answer := range map[string]func(string, *kmsg.SASLAuthenticateResponse){
		"invalid_token": func(_ string, r *kmsg.SASLAuthenticateResponse) {
			r.SASLAuthBytes = []byte(`{"status": "invalid_token hunter2"}`)
		},
		"no such pool": func(message string, r *kmsg.SASLAuthenticateResponse) {
			r.ErrorCode, r.ErrorMessage = int16(kafka.SASLAuthenticationFailed), new("no such pool: "+message)
		},
	} {
		err := bearerBroker(t, OAuth{Token: "hunter2"}, answer)()
		if text := fmt.Sprint(err); IsRoutine(err) || !strings.Contains(text, want) || strings.Contains(text, "hunter2") {
			t.Errorf("got %v, want %q and no token", err, want)
		}
	}
}

func issuedBy(t *testing.T, issue http.HandlerFunc) OAuth {
	return OAuth{TokenURL: TokenServer(t, issue), ClientID: "reader", ClientSecret: "hunter2", Scope: "a b"}
}

func TestATokenIsSharedRenewedAndKeptWhileItsIssuerIsDown(t *testing.T) {
	var issued atomic.Int32
	oauth := issuedBy(t, func(w http.ResponseWriter, _ *http.Request) {
		if n := issued.Add(1); n <= 2 {
			fmt.Fprintf(w, `{"access_token": "t%d", "expires_in": 3600}`, n)
		} else {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	i := Must(newIssuer(&oauth, false))
	after := func(minutes time.Duration) string {
		i.renewAt, i.expireAt = i.renewAt.Add(-minutes*time.Minute), i.expireAt.Add(-minutes*time.Minute)
		token, err := i.token(t.Context())
		return fmt.Sprint(token, " ", err != nil)
	}
	got := []string{after(0), after(30), after(20), after(50), after(20)}
	if want := []string{"t1 false", "t1 false", "t2 false", "t2 false", " true"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAnIssuersErrorsHoldNoSecret(t *testing.T) {
	for want, issue := range map[string]http.HandlerFunc{
		"401 invalid_client": nil,
		"answered 307": func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, "/hunter2", http.StatusTemporaryRedirect)
		},
		"not JSON": func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hunter2") },
		"one word": func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"access_token": "a hunter2"}`) },
		"EOF":      func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
	} {
		oauth := issuedBy(t, issue)
		if issue == nil {
			oauth.ClientSecret += "2"
		}
		_, err := Must(newIssuer(&oauth, false)).token(t.Context())
		if text := fmt.Sprint(err); !strings.Contains(text, want) || strings.Contains(text, "hunter2") {
			t.Errorf("got %v, want %q and no secret", err, want)
		}
	}
}

func TestALoginBeforeKafka1HasBareMessages(t *testing.T) {
	near, far := net.Pipe()
	defer near.Close()
	got := make([]byte, 6)
	go func() {
		defer far.Close()
		Must(io.ReadFull(far, got))
		Must(io.WriteString(far, "\x00\x00\x00\x03yes"))
	}()
	c := &conn{Conn: near, versions: map[protocol.ApiKey]kmsg.ApiVersionsResponseApiKey{protocol.SaslHandshake: {MaxVersion: 0}}}
	if reply := Must(c.exchangeSASL([]byte("hi"), "hi")); string(reply) != "yes" || string(got) != "\x00\x00\x00\x02hi" {
		t.Errorf("sent %q and got %q", got, reply)
	}
}
