package broker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/segmentio/kafka-go/sasl"

	"github.com/replayring/replayring/internal/textfile"
)

// OAuth has the settings of OAUTHBEARER. The token comes from exactly one of Token, TokenFile and TokenURL.
type OAuth struct {
	Token     string `json:"token,omitempty"`
	TokenFile string `json:"token_file,omitempty"` // read again for each connection
	// TokenURL issues tokens for the client's credentials. Scope is optional, with spaces between its parts.
	TokenURL     string `json:"token_url,omitempty"`
	ClientID     string `json:"client_id,omitempty"`
	ClientSecret string `json:"client_secret,omitempty"`
	Scope        string `json:"scope,omitempty"`
	// Extensions go to the broker with the token (KIP-342).
	Extensions map[string]string `json:"extensions,omitempty"`
}

// What RFC 6750 and RFC 7628 allow in the first message.
var (
	bearerToken    = regexp.MustCompile(`^[A-Za-z0-9._~+/-]+=*$`)
	extensionKey   = regexp.MustCompile(`^[A-Za-z]+$`)
	extensionValue = regexp.MustCompile(`^[ -~]+$`)
)

func (o *OAuth) isZero() bool {
	return o.Token+o.TokenFile+o.TokenURL+o.ClientID+o.ClientSecret+o.Scope == "" && len(o.Extensions) == 0
}

// bearerCredentials checks the settings, and returns login.credentials. It contacts nobody.
func (o *OAuth) bearerCredentials(insecure bool) (func(context.Context) (sasl.Mechanism, string, error), error) {
	var extensions strings.Builder
	for _, key := range slices.Sorted(maps.Keys(o.Extensions)) {
		if !extensionKey.MatchString(key) || key == "auth" || !extensionValue.MatchString(o.Extensions[key]) {
			return nil, fmt.Errorf("sasl.extensions %q: want a name of letters other than auth, and a value of printable ASCII", key)
		}
		extensions.WriteString(key + "=" + o.Extensions[key] + "\x01")
	}
	getToken, err := o.tokenSource(insecure)
	return func(ctx context.Context) (sasl.Mechanism, string, error) {
		token, err := getToken(ctx)
		return bearer{token, extensions.String()}, token, err
	}, err
}

func (o *OAuth) tokenSource(insecure bool) (func(context.Context) (string, error), error) {
	given := slices.DeleteFunc([]string{o.Token, o.TokenFile, o.TokenURL}, func(setting string) bool { return setting == "" })
	switch {
	case len(given) != 1:
		return nil, errors.New("sasl: OAUTHBEARER wants exactly one of token, token_file and token_url")
	case o.TokenURL != "":
		issuer, err := newIssuer(o, insecure)
		return issuer.token, err
	case o.ClientID+o.ClientSecret+o.Scope != "":
		return nil, errors.New("sasl: client_id, client_secret and scope need token_url")
	}
	_, err := o.localToken()
	return func(context.Context) (string, error) { return o.localToken() }, err
}

func (o *OAuth) localToken() (string, error) {
	if o.TokenFile == "" {
		return checkToken("sasl.token", o.Token)
	}
	text, err := textfile.Read(o.TokenFile)
	if err != nil {
		return "", fmt.Errorf("sasl.token_file: %w", err)
	}
	return checkToken(fmt.Sprintf("sasl.token_file %q", o.TokenFile), string(text))
}

// checkToken returns the token without the space around it. Its error does not quote the text.
func checkToken(origin, text string) (string, error) {
	if token := strings.TrimSpace(text); bearerToken.MatchString(token) {
		return token, nil
	}
	return "", fmt.Errorf("%s: want only a bearer token, which is one word of letters, digits and -._~+/=", origin)
}

// bearer is the OAUTHBEARER mechanism (RFC 7628), which kafka-go lacks.
type bearer struct{ token, extensions string }

func (bearer) Name() string { return "OAUTHBEARER" }

func (b bearer) Start(context.Context) (sasl.StateMachine, []byte, error) {
	return b, []byte("n,,\x01auth=Bearer " + b.token + "\x01" + b.extensions + "\x01"), nil
}

// Next takes the broker's answer, which is empty if it accepts the token.
func (b bearer) Next(_ context.Context, challenge []byte) (bool, []byte, error) {
	if len(challenge) == 0 {
		return true, nil, nil
	}
	var refusal struct{ Status string }
	_ = json.Unmarshal(challenge, &refusal) // with no status, it is still a refusal
	return false, nil, fmt.Errorf("the broker refused the token, which may have expired: %.100q", strings.ReplaceAll(refusal.Status, b.token, "(secret)"))
}
